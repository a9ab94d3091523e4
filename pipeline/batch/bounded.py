"""Runs a job's template in a child process, under the limits that chat templates have."""

import os
import pickle
import signal
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from strata.shm import limits
from strata.shm.errors import InputError

K = TypeVar("K")
R = TypeVar("R")

_CHUNK_ITEMS, _CHUNK_BYTES = 256, 1 << 18  # for each round trip


def bounded_map(
    function: Callable[[Any], R], items: Iterable[tuple[K, Any]]
) -> Generator[tuple[K, R], None, None]:
    """Yields (key, function(argument)) for each (key, argument). Each call has the whole time limit."""
    ours, theirs = socket.socketpair()
    with theirs:
        if (child := os.fork()) == 0:
            _serve(function, theirs)
    try:
        with ours, ours.makefile("rb") as replies:
            for keys, arguments in _chunks(items):
                try:
                    ours.sendall(pickle.dumps(arguments))
                    for key in keys:
                        yield key, pickle.load(replies)
                except (EOFError, OSError, pickle.UnpicklingError):
                    status, child = os.waitpid(child, 0)[1], 0
                    limit = limits.exceeded(os.waitstatus_to_exitcode(status))
                    raise InputError(f"the template took more than {limit}", "template_limit") from None
    finally:
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _chunks(items: Iterable[tuple[K, Any]]) -> Iterator[tuple[list[K], list[bytes]]]:
    keys, arguments, size = [], [], 0
    for key, argument in items:
        keys.append(key)
        arguments.append(pickle.dumps(argument))
        if (size := size + len(arguments[-1])) >= _CHUNK_BYTES or len(keys) >= _CHUNK_ITEMS:
            yield keys, arguments
            keys, arguments, size = [], [], 0
    if keys:
        yield keys, arguments


def _serve(function: Callable[[Any], object], parent: socket.socket) -> NoReturn:
    try:
        limits.confine(parent.fileno())
        with parent.makefile("rb") as requests, parent.makefile("wb") as replies:
            while True:
                for argument in pickle.load(requests):
                    limits.allow_time(len(argument))
                    pickle.dump(function(pickle.loads(argument)), replies)
                replies.flush()
    finally:
        os._exit(1)  # never back into the parent's code
