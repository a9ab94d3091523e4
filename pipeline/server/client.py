"""One request's client: reads its body, notices when it leaves, and writes its reply or stream."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from strata.pipeline.protocols.base import Events
from strata.pipeline.protocols.errors import Rejection
from strata.pipeline.server.replies import error_response
from strata.pipeline.server.settings import Settings
from strata.shm.errors import StrataError
from strata.workers.messages import Update

T = TypeVar("T")
Signal = tuple[int, Update] | Literal["done", "gone", "ping"]  # an update comes with its choice

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Client:
    """Every wait raises ClientDisconnect once the client is gone."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self._request, self._send, self._settings = Request(scope, receive), send, settings
        self._loop = asyncio.get_running_loop()
        self._signals: asyncio.Queue[Signal] = asyncio.Queue()
        self._events: Events | None = None
        self._is_streaming = False  # whether the status and headers of a stream have gone out
        self._to_cancel: list[Future[Any] | asyncio.Task[None]] = []
        self.content_length = int(self._request.headers.get("content-length", 0))

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body, which must arrive whole within `patience_s`."""
        deadline, stream = self._loop.time() + self._settings.patience_s, self._request.stream()
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(stream, None)
            except TimeoutError:
                problem = f"the body did not arrive within {self._settings.patience_s:g} s"
                raise Rejection(408, problem, "request_timeout") from None
            if chunk is None:
                return
            yield chunk

    def notify(self, signal: Signal) -> None:
        """Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._signals.put_nowait, signal)

    async def wait(self, future: Future[T], events: Events | None = None) -> T:
        """The future's result. With `events`, the updates that come meanwhile are streamed."""
        self._events = events
        self._to_cancel += [future, asyncio.create_task(self._watch())]
        future.add_done_callback(lambda _: self.notify("done"))
        written: list[bytes] = []
        while (signal := await self._signals.get()) != "done":
            if signal == "gone":
                raise ClientDisconnect
            assert events
            if not self._is_streaming:  # the engine has admitted the request, so the status is 200
                await self._begin_stream()
                self._to_cancel.append(asyncio.create_task(self._ping()))
            written += events.ping() if signal == "ping" else events.push(*signal)
            if written and self._signals.empty():
                await self.stream(written)
                written = []
        if written:
            await self.stream(written)
        return future.result()

    async def stream(self, events: list[bytes], more: bool = True) -> None:
        await self._write({"type": "http.response.body", "body": b"".join(events), "more_body": more})

    async def reply(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._write)

    async def fail(self, error: StrataError) -> None:
        if self._events and not self._is_streaming and self._events.streams_refusal(error):
            await self._begin_stream()
        if self._events and self._is_streaming:
            await self.stream(self._events.fail(error), more=False)
        else:
            await self.reply(error_response(self._request.scope["path"], error))

    def close(self) -> None:
        """Cancels whatever the engine still does for this client."""
        for each in self._to_cancel:
            each.cancel()

    async def _begin_stream(self) -> None:
        await self._write({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._signals.put_nowait("gone")

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(self._settings.ping_s)
            self._signals.put_nowait("ping")

    async def _write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._settings.patience_s):
                await self._send(message)
        except (TimeoutError, OSError):
            raise ClientDisconnect from None
