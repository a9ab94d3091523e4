"""Accepts connections, and closes idle ones before they use up the process's file descriptors."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_SPARE_DESCRIPTORS = 128  # for the engine's sockets and files
_GRACE_S = 1.0  # a connection has this long to send a request, even when others wait
_RETRY_S = 0.1


class Connection(H11Protocol):
    """uvicorn times a connection out only after its first response, and any byte stops that timer."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._active_at = time.monotonic()

    def on_response_complete(self) -> None:
        self._active_at = time.monotonic()
        super().on_response_complete()

    def idle_s(self) -> float:
        """Time without a request. Half a request line does not count as one."""
        is_busy = self.cycle and not self.cycle.response_complete and not self.transport.is_closing()
        return 0.0 if is_busy else time.monotonic() - self._active_at


class Connections:
    """asyncio's own server accepts until it runs out of descriptors, and then logs each failure."""

    def __init__(self, create: Callable[[], Connection], open_connections: set[Any]) -> None:
        self._create = create
        self._open: set[Connection] = open_connections  # each one adds and removes itself
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2)

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(self._create, accepted)
            except OSError:
                await asyncio.sleep(_RETRY_S)
            while len(self._open) >= self._limit:
                self.close_idle(_GRACE_S)
                await asyncio.sleep(_RETRY_S)

    def close_idle(self, seconds: float) -> None:
        for connection in list(self._open):
            if connection.idle_s() > seconds:
                connection.transport.abort()  # close() would wait for a client that reads nothing

    def close_all(self) -> None:
        for connection in list(self._open):
            connection.transport.abort()
