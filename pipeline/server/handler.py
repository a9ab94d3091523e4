"""Carries a POST request from its client to the engine, and the reply back."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from strata.pipeline import display
from strata.pipeline.engine import Engine
from strata.pipeline.protocols.base import ApiRequest, Stamp, model_name
from strata.pipeline.protocols.bodies import NO_LIMIT
from strata.pipeline.protocols.errors import Rejection, context_exceeded, status_of
from strata.pipeline.protocols.routes import Parser
from strata.pipeline.protocols.tokens import TokenQuery
from strata.pipeline.server import log
from strata.pipeline.server.client import Client
from strata.pipeline.server.json_body import JsonBody
from strata.pipeline.server.metrics import Metrics
from strata.pipeline.server.replies import json_response
from strata.pipeline.server.settings import Settings
from strata.shm.errors import StrataError
from strata.workers.messages import Update
from strata.workers.request import Request

T = TypeVar("T")

_CLIENT_LEFT = 499  # only for the log and the metrics
_LARGE_BODY = 2 << 20  # in memory
_BODIES_HELD = 32  # all open bodies together may take this many times the largest body's bytes
_MIN_HELD = 256 << 20


@dataclass(eq=False)
class _Open:
    """A request that the server holds."""

    route: str
    client: Client
    body: JsonBody
    places: int = 1  # in the engine's slots and queue: one for each choice


class Handler:
    """The ASGI application of every route in `parsers`."""

    def __init__(
        self, parsers: dict[str, Parser], engine: Engine, settings: Settings, metrics: Metrics
    ) -> None:
        self._parsers, self._engine, self._settings, self._metrics = parsers, engine, settings, metrics
        self._model = model_name(engine.config)
        self._open: set[_Open] = set()
        # Large bodies take turns on a thread of their own, so small ones never wait behind them.
        self._large_bodies = ThreadPoolExecutor(1, "large-bodies")
        metrics.open_requests.set_function(lambda: len(self._open))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, began = scope["route"].path, time.perf_counter()
        client = Client(scope, receive, send, self._settings)
        request = _Open(route, client, JsonBody(self._settings.max_body_bytes))
        self._open.add(request)
        try:
            status, outcome = 200, await self._answer(request)
        except ClientDisconnect:
            status, outcome = _CLIENT_LEFT, "the client left"
        except StrataError as error:
            if prompt_tokens := getattr(error, "prompt_tokens", None):
                error = context_exceeded(prompt_tokens, self._engine.spec.context)
            status = status_of(error)
            outcome = getattr(error, "code", str(error))  # a refusal's message may quote the user's text
            with contextlib.suppress(ClientDisconnect):
                await client.fail(error)
        finally:
            self._open.remove(request)
            client.close()
        self._metrics.requests.labels(route, status).inc()
        if self._settings.logs_requests:
            display.say(f"{route} {status} after {time.perf_counter() - began:.2f} s: {outcome}")

    async def _answer(self, request: _Open) -> str:
        """Returns the rest of the log line."""
        self._check_queue(request)
        await self._receive(request)
        parsed = await self._in_thread(request, lambda: self._parsers[request.route](request.body.decode()))
        if isinstance(parsed, TokenQuery):
            return await self._tokenize(request, parsed)
        request.places = parsed.choices
        self._check_queue(request)
        return await self._generate(request, parsed)

    def _check_queue(self, request: _Open) -> None:
        """Refuses a request if the queue is full. The only open request is always taken, whatever its `n`."""
        slots, queue = self._engine.spec.slots, self._settings.queue
        if len(self._open) > 1 and sum(each.places for each in self._open) > slots + queue:
            request.places = 0
            raise Rejection(429, f"all {slots} slots and {queue} places in the queue are taken", "queue_full")

    async def _receive(self, request: _Open) -> None:
        request.body.check_length(request.client.content_length)
        limit = max(_BODIES_HELD * self._settings.max_body_bytes, _MIN_HELD)
        async for chunk in request.client.chunks():
            request.body.add(chunk)
            if request.body.memory > _LARGE_BODY and sum(each.body.memory for each in self._open) > limit:
                raise Rejection(429, f"the open requests fill all {limit >> 20} MiB for bodies", "queue_full")

    async def _tokenize(self, request: _Open, query: TokenQuery) -> str:
        future = await self._in_thread(request, lambda: query.submit(self._engine))
        tokenized = await request.client.wait(future)
        reply = await asyncio.to_thread(lambda: json_response(query.reply(tokenized, self._engine)))
        await request.client.reply(reply)
        return f"{len(tokenized.tokens):,} tokens"

    async def _generate(self, request: _Open, asked: ApiRequest) -> str:
        client, progress = request.client, log.PrefillProgress(request.route)

        def on_update(choice: int, update: Update) -> None:
            if self._settings.logs_requests:
                progress.observe(update)
            if asked.stream:
                client.notify((choice, update))

        asked.prompts = list(map(self._with_server_defaults, asked.prompts))
        stamp = Stamp(secrets.token_hex(12), int(time.time()), self._model)
        future = await self._in_thread(request, lambda: asked.submit(self._engine, on_update=on_update))
        events = asked.events(stamp) if asked.stream else None
        results = await client.wait(future, events)
        self._metrics.add(results)
        if events:
            await client.stream(events.finish(results), more=False)
        else:
            await client.reply(await asyncio.to_thread(lambda: json_response(asked.reply(results, stamp))))
        return log.summary(results, asked.samples)

    def _with_server_defaults(self, request: Request) -> Request:
        sampling = request.sampling
        if request.messages and sampling.max_tokens is None:  # clients expect no limit unless they set one
            sampling = replace(sampling, max_tokens=NO_LIMIT)
        return replace(request, sampling=sampling, explain_cache=self._settings.explain_cache)

    async def _in_thread(self, request: _Open, work: Callable[[], T]) -> T:
        """For work that grows with the body. On the event loop it would stall every stream."""
        threads = self._large_bodies if request.body.memory > _LARGE_BODY else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
