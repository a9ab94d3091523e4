"""Carries one request from its socket to the engine, and its answer back."""

import asyncio
import codecs
import contextlib
import secrets
import time
from concurrent.futures import Future
from typing import Any, Literal

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive, Scope, Send

from strata.pipeline import display
from strata.pipeline.engine import Engine
from strata.pipeline.protocols import anthropic, openai
from strata.pipeline.protocols.call import Events, Rejection, Request, model_name, status_of
from strata.pipeline.results import ChatResult
from strata.pipeline.server.metrics import Metrics
from strata.pipeline.server.responses import error_response, json_response
from strata.pipeline.server.settings import Settings
from strata.shm.errors import InputError, StrataError
from strata.workers import messages

ROUTES = (openai.CHAT, openai.COMPLETIONS, anthropic.MESSAGES, anthropic.COUNT_TOKENS)

_CLIENT_LEFT = 499  # only for the log and the metrics
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

News = messages.Text | Literal["done", "gone", "ping"]


class Answers:
    """The ASGI application of every route in ROUTES."""

    def __init__(self, engine: Engine, settings: Settings, metrics: Metrics) -> None:
        self._engine, self._settings, self._metrics = engine, settings, metrics
        self._model = model_name(engine.config)
        self._open = 0
        metrics.open_requests.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, began = scope["route"].path, time.perf_counter()
        exchange = _Exchange(scope, receive, send, self._settings)
        self._open += 1
        try:
            status, outcome = 200, await self._answer(route, exchange)
        except ClientDisconnect:
            status, outcome = _CLIENT_LEFT, "the client left"
        except StrataError as error:
            status = status_of(error)
            outcome = getattr(error, "code", str(error))  # a refusal's words may quote the user's text
            with contextlib.suppress(ClientDisconnect):
                await exchange.fail(error)
        finally:
            self._open -= 1
            exchange.close()
        self._metrics.requests.labels(route, status).inc()
        if self._settings.logs_requests:
            display.say(f"{route} {status} after {time.perf_counter() - began:.2f} s: {outcome}")

    async def _answer(self, route: str, exchange: "_Exchange") -> str:
        """Returns some words for the log."""
        slots, queue = self._engine.spec.slots, self._settings.queue
        if self._open > slots + queue:
            raise Rejection(429, f"all {slots} slots and {queue} places in the queue are taken", "queue_full")
        request = self._parse(route, await exchange.read_json())
        if route == anthropic.COUNT_TOKENS:
            count = await exchange.wait(request.call.count(self._engine))
            await exchange.reply({"input_tokens": count})
            return f"{count} prompt tokens"

        names: dict[str, Any] = {
            "id": secrets.token_hex(12),
            "created": int(time.time()),
            "model": self._model,
        }
        future = request.call.submit(self._engine, on_text=exchange.tell if request.stream else None)
        result: ChatResult = await exchange.wait(future, request.events(**names) if request.stream else None)
        self._metrics.add(result)
        if not request.stream:
            await exchange.reply(request.reply(result, **names))
        prompt, generated, cached = msgspec.structs.astuple(result.usage)
        return f"{prompt} prompt tokens ({cached} cached), {generated} generated"

    def _parse(self, route: str, body: object) -> Request:
        if route.startswith(anthropic.MESSAGES):
            request = anthropic.parse(route, body)
        else:
            request = openai.parse(route, body, may_stream=True)
        if route == openai.CHAT:  # its clients expect no limit unless they set one
            request.call.sampling.setdefault("max_tokens", self._engine.spec.context)
        request.call.explain_cache = self._settings.explain_cache
        return request


class _Exchange:
    """One request's socket. Its waits raise ClientDisconnect once the client is gone."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self._request, self._send, self._settings = HttpRequest(scope, receive), send, settings
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[News] = asyncio.Queue()
        self._events: Events | None = None  # set once the stream has begun
        self._to_cancel: list[Future[Any] | asyncio.Task[None]] = []

    async def read_json(self) -> object:
        limit, body = self._settings.max_body_bytes, bytearray()
        too_large = Rejection(413, f"the body is larger than {limit} bytes", "request_too_large")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self._settings.patience_s):
                async for chunk in self._request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            problem = f"the body did not arrive within {self._settings.patience_s:g} s"
            raise Rejection(408, problem, "request_timeout") from None
        try:
            return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON in UTF-8: {error}", "invalid_json") from None

    def tell(self, news: News) -> None:
        """Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def wait(self, future: Future[Any], events: Events | None = None) -> Any:
        """The future's result. With `events`, the answer is streamed on the way."""
        self._to_cancel += [future, asyncio.create_task(self._watch_client())]
        future.add_done_callback(lambda _: self.tell("done"))
        chunks: list[bytes] = []
        while (news := await self._news.get()) != "done":
            if news == "gone":
                raise ClientDisconnect
            if news == "ping":
                chunks.append(b": ping\n\n")
            elif events and self._events:
                chunks += events.push(news)
            elif events:  # only now is it known that the status is 200
                await self._write({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._events, chunks = events, events.begin(news)
                self._to_cancel.append(asyncio.create_task(self._ping()))
            if chunks and self._news.empty():
                await self._write_events(chunks)
                chunks = []
        if chunks:
            await self._write_events(chunks)
        result = future.result()
        if events:
            await self._write_events(events.finish(result), more=False)
        return result

    async def reply(self, body: object) -> None:
        await json_response(body)(self._request.scope, self._request.receive, self._write)

    async def fail(self, error: StrataError) -> None:
        if self._events:
            await self._write_events(self._events.fail(error), more=False)
        else:
            scope = self._request.scope
            await error_response(scope["path"], error)(scope, self._request.receive, self._write)

    def close(self) -> None:
        for each in self._to_cancel:
            each.cancel()

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait("gone")

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(self._settings.ping_s)
            self._news.put_nowait("ping")

    async def _write_events(self, chunks: list[bytes], more: bool = True) -> None:
        await self._write({"type": "http.response.body", "body": b"".join(chunks), "more_body": more})

    async def _write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._settings.patience_s):
                await self._send(message)
        except (TimeoutError, OSError):
            raise ClientDisconnect from None
