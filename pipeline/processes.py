"""Starts and ends the worker processes of one run."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping

import msgspec

from strata.shm import segment
from strata.shm.segment import Bytes
from strata.workers.memory_plan import EXCHANGE
from strata.workers.specs import ROUTER, RunSpec, WorkerSpec


class Processes:
    """The kernel ends each worker when the thread that called `spawn` ends, so that thread must stay."""

    def __init__(self) -> None:
        self.exchanges: dict[str, Bytes] = {}  # of a recorded run, by their segments' names
        self._by_name: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, process in self._by_name.items()}

    def spawn(self, run: RunSpec, run_id: str, segment_sizes: Mapping[str, int]) -> None:
        with contextlib.ExitStack() as own_descriptors:  # only the workers keep the memory alive
            segments = {}
            for name, size in segment_sizes.items():
                segments[name] = segment.create(name, size)
                own_descriptors.callback(os.close, segments[name])
                if run.recorded and name.startswith(EXCHANGE):
                    self.exchanges[name] = segment.attach(segments[name])
            for name in run.workers:
                shared = {} if name == ROUTER else segments
                self._spawn(
                    WorkerSpec(name=name, run=run, run_id=run_id, supervisor_pid=os.getpid(), segments=shared)
                )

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
        for process in self._by_name.values():
            process.kill()
        self.wait(self._by_name, timeout_s=10)  # unpinning many gigabytes takes a while

    def _spawn(self, spec: WorkerSpec) -> None:
        process = self._by_name[spec.name] = subprocess.Popen(
            [sys.executable, "-P", "-m", "strata.workers.main", spec.name],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=(*spec.segments.values(), *spec.run.descriptors.values()),
            process_group=0,  # the terminal's Ctrl-C then reaches the supervisor alone
        )
        assert process.stdin is not None
        with process.stdin, contextlib.suppress(BrokenPipeError):  # `deaths` reports it
            process.stdin.write(msgspec.json.encode(spec))


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
