"""What the supervisor tells a new worker, over the socket that is its standard input.

A worker starts before the run is planned. So it cannot inherit the run's descriptors, and is sent them.
"""

import os
import socket

import msgspec
from msgspec.structs import replace

from strata.workers.backends import BackendName
from strata.workers.specs import WorkerSpec

_MOST_BYTES = 1 << 20


class Standby(msgspec.Struct, frozen=True):
    """The first message."""

    supervisor_pid: int
    backend: BackendName | None  # the one to load ahead


def send_standby(line: socket.socket, standby: Standby) -> None:
    line.send(msgspec.json.encode(standby))


def receive_standby(line: socket.socket) -> Standby:
    return msgspec.json.decode(line.recv(_MOST_BYTES), type=Standby)


def send_spec(line: socket.socket, spec: WorkerSpec) -> None:
    line.send(msgspec.json.encode(spec))
    for descriptor in (*spec.segments.values(), *spec.run.descriptors.values()):
        socket.send_fds(line, [b"."], [descriptor])


def receive_spec(line: socket.socket) -> WorkerSpec:
    """With this process's numbers for the descriptors. Raises EOFError if the supervisor has given up."""

    def next_descriptor() -> int:
        if not (descriptors := socket.recv_fds(line, 1, 1)[1]):
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    if not (encoded := line.recv(_MOST_BYTES)):
        raise EOFError
    spec = msgspec.json.decode(encoded, type=WorkerSpec)
    segments = {name: next_descriptor() for name in spec.segments}
    files = {path: next_descriptor() for path in spec.run.descriptors}
    return replace(spec, segments=segments, run=replace(spec.run, descriptors=files))
