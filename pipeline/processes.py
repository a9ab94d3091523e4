"""Starts and ends the worker processes of one run."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping

from strata.shm import segment
from strata.shm.segment import Bytes
from strata.workers import handover
from strata.workers.backends import BackendName
from strata.workers.memory_plan import EXCHANGE
from strata.workers.specs import CPU_EXPERTS, PRIMARY, ROUTER, RunSpec, WorkerSpec


class Processes:
    """The kernel ends each worker when the thread that started it ends, so that thread must stay."""

    def __init__(self) -> None:
        self.exchanges: dict[str, Bytes] = {}  # of a recorded run, by their segments' names
        self._by_name: dict[str, subprocess.Popen[bytes]] = {}
        self._waiting: dict[str, tuple[socket.socket, BackendName | None]] = {}  # for their WorkerSpec

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, process in self._by_name.items()}

    def prepare(self, workers: Mapping[str, BackendName | None]) -> None:
        """Starts these workers before the run is planned, so that they load their code meanwhile.

        Each is given with the back end that it will probably use.
        """
        for name, backend in workers.items():
            self._start(name, backend)

    def spawn(self, run: RunSpec, run_id: str, segment_sizes: Mapping[str, int]) -> None:
        """Gives every worker of the run its task, and ends those that were prepared in vain."""
        backends: dict[str, BackendName] = {PRIMARY: "cpu", CPU_EXPERTS: "cpu"}
        backends |= {device.name: device.backend for device in run.devices}
        for name, (_, backend) in list(self._waiting.items()):
            if name not in run.workers or backend != backends.get(name):
                self._end(name)
        self.prepare({name: backends.get(name) for name in run.workers if name not in self._waiting})
        with contextlib.ExitStack() as own_descriptors:  # only the workers keep the memory alive
            segments = {}
            for name, size in segment_sizes.items():
                segments[name] = segment.create(name, size)
                own_descriptors.callback(os.close, segments[name])
                if run.recorded and name.startswith(EXCHANGE):
                    self.exchanges[name] = segment.attach(segments[name])
            for name in run.workers:
                spec = WorkerSpec(
                    name=name, run=run, run_id=run_id, segments={} if name == ROUTER else segments
                )
                with self._waiting.pop(name)[0] as line, contextlib.suppress(ConnectionError):  # see `deaths`
                    handover.send_spec(line, spec)

    def deaths(self) -> list[str]:
        """One sentence for each worker that has ended."""
        return [
            f"the {name} worker (pid {process.pid}) {_describe_exit(status)}"
            for name, process in self._by_name.items()
            if (status := process.poll()) is not None
        ]

    def wait(self, names: Iterable[str], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for name in names:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._by_name[name].wait(max(0, deadline - time.monotonic()))

    def kill(self) -> None:
        self.exchanges.clear()
        while self._waiting:
            self._waiting.popitem()[1][0].close()
        for process in self._by_name.values():
            process.kill()
        self.wait(self._by_name, timeout_s=10)  # unpinning many gigabytes takes a while

    def _start(self, name: str, backend: BackendName | None) -> None:
        line, their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._waiting[name] = line, backend
        handover.send_standby(line, handover.Standby(os.getpid(), backend))
        with their_end:
            self._by_name[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "strata.workers.main", name],
                stdin=their_end.fileno(),
                process_group=0,  # the terminal's Ctrl-C then reaches the supervisor alone
            )

    def _end(self, name: str) -> None:
        self._waiting.pop(name)[0].close()
        process = self._by_name.pop(name)
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in a GPU's driver
            process.wait(1)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
