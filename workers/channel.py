"""Typed messages between the processes of one run, over ZeroMQ."""

import functools
import math
import operator
import os
import select
import threading
from typing import Any

import msgspec
import zmq

from strata.workers.messages import Message

_ANY_MESSAGE = functools.reduce(operator.or_, Message.__subclasses__())
_LINGER_MS = 500  # time for a worker's last messages to leave; short, as the receiver may be gone
_RECONNECT_MS = 20  # a sender may start before its receiver
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # enum arithmetic costs more than the check itself


class Channel:
    """One process's inbox and outboxes. Any thread may send; one thread receives.

    Messages from one sender to one receiver arrive in order.
    """

    def __init__(self, run_id: str, name: str) -> None:
        self._run_id = run_id
        self._context = zmq.Context()
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.setsockopt(zmq.RCVHWM, 0)
        self._inbox.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())  # abstract sockets have no file mode
        self._inbox.bind(self._endpoint(name))
        self._activity = select.poll()
        self._activity.register(self._inbox.fileno(), select.POLLIN)
        self._was_empty = False
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(_ANY_MESSAGE)

    def send(self, to: str, message: Message) -> None:
        """Never blocks: the message waits in memory for its receiver. A closed channel sends nothing."""
        encoded = msgspec.msgpack.encode(message)
        with self._sending:
            if self._context.closed:
                return
            if to not in self._outboxes:
                self._outboxes[to] = self._connect(to)
            self._outboxes[to].send(encoded)

    def receive(self, timeout_s: float | None) -> Message | None:
        """The next message, or None if none comes in time. A timeout of None waits for ever."""
        if timeout_s == 0:
            return self._decoder.decode(self._inbox.recv()) if self._has_message() else None
        self._was_empty = False
        if timeout_s is not None and not self._inbox.poll(math.ceil(max(timeout_s, 0) * 1000)):
            return None
        return self._decoder.decode(self._inbox.recv())

    def wait(self, descriptors: list[int], timeout_s: float | None) -> list[int]:
        """Waits for a message or a readable descriptor, and returns the readable descriptors."""
        self._was_empty = False
        timeout = -1 if timeout_s is None else math.ceil(max(timeout_s, 0) * 1000)
        watched: list[Any] = [(each, _POLLIN) for each in (self._inbox, *descriptors)]
        events: list[Any] = zmq.zmq_poll(watched, timeout)
        return [each for each, _ in events if isinstance(each, int)]

    def close(self) -> None:
        with self._sending:
            self._context.destroy(linger=_LINGER_MS)

    def _has_message(self) -> bool:
        # Polling the descriptor is far cheaper than asking ZeroMQ, but it signals only new messages.
        if not self._was_empty or self._activity.poll(0):
            self._was_empty = not int(self._inbox.getsockopt(_EVENTS)) & _POLLIN
        return not self._was_empty

    def _connect(self, to: str) -> "zmq.Socket[bytes]":
        outbox: zmq.Socket[bytes] = self._context.socket(zmq.PUSH)
        outbox.setsockopt(zmq.SNDHWM, 0)
        outbox.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MS)
        outbox.connect(self._endpoint(to))
        return outbox

    def _endpoint(self, name: str) -> str:
        # An abstract socket has no file, so its name is short and nothing is left after a kill.
        return f"ipc://@strata-{self._run_id}-{name}"
