"""Turns a pass's ops into kernel launches, for batches of up to some number of rows.

Each op's own launch function lies beside its tracing function, in ops/. None of this needs a GPU or CuPy.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

from strata.kernels.abi import SMALL_BATCH_ROWS
from strata.kernels.cuda.modules import Module, Target, trunk_module
from strata.kernels.cuda.sizing import Grid, ceil
from strata.kernels.graph.batch import batch_bytes
from strata.kernels.graph.op import OpType, Role
from strata.kernels.graph.waves import NO_WAVES, Waves

if TYPE_CHECKING:
    from strata.kernels.cuda.queue import Queue

_OVERLAPPED_ROWS = 32


class Launcher:
    def __init__(
        self,
        target: Target,
        queues: list["Queue"],
        rows: int,
        can_miss: bool,
        batch: int,
        shared_tiles: int,
        waves: Waves = NO_WAVES,
    ) -> None:
        """`batch` and `shared_tiles` are the device's addresses of a Batch and of SharedTileSums."""
        self.target, self.rows, self.can_miss, self.waves = target, rows, can_miss, waves
        self.main, self.side, self.branch = queues
        self.batch, self.shared_tiles = c_void_p(batch), c_void_p(shared_tiles)
        limits = target.program.limits
        self.small = rows <= SMALL_BATCH_ROWS
        self.logits_rows = min(rows, limits.logits_rows)
        self.segments = min(self.logits_rows, limits.slots)
        self.waiting: deque[tuple[OpType, Any]] = deque()  # an op may take the next ones, to fuse with them
        self._forked = False

    def launch_pass(self, host_batch: int, ops: list[tuple[OpType, Any]]) -> None:
        # Blocks that start early crowd onto the first free processors, which slows a long kernel.
        for queue in (self.main, self.side, self.branch):
            queue.has_short_kernels = self.rows <= _OVERLAPPED_ROWS
        blocks = ceil(batch_bytes(self.rows), 16 * 256)
        self.launch(trunk_module(self.target), "load_batch", blocks, 256, c_void_p(host_batch), self.rows)
        self.main.end_overlap()  # so every kernel may read the batch before it waits
        self.waiting.extend(ops)
        self.launch_until(None)
        self.join()

    def launch_until(self, role: Role | None) -> None:
        """Launches the waiting ops before the first one with this role, or all of them."""
        while self.waiting and not (role and self.waiting[0][0].role is role):
            kind, args = self.waiting.popleft()
            kind.launch(self, args)

    @contextlib.contextmanager
    def on_branch(self) -> Iterator[None]:
        """What is launched meanwhile goes to `branch`. The caller says what follows what."""
        self.main, self.branch = self.branch, self.main
        yield
        self.main, self.branch = self.branch, self.main

    def launch(
        self,
        module: Module,
        kernel: str,
        grid: Grid,
        threads: int,
        args: Any,
        *more: Any,
        shared_bytes: int = 0,
    ) -> None:
        """Launches kernel(args, batch, *more)."""
        self.main.launch(module, kernel, grid, threads, args, self.batch, *more, shared_bytes=shared_bytes)

    @property
    def next_args(self) -> Any:
        return self.waiting[0][1] if self.waiting else None

    def take(self, kind: OpType, fuses: Callable[[Any], bool]) -> Any:
        """The next op's arguments, if it is of this kind and `fuses`. The caller then launches it."""
        if self.waiting and self.waiting[0][0] is kind and fuses(self.waiting[0][1]):
            return self.waiting.popleft()[1]
        return None

    def rows_of(self, args: Any) -> int:
        return self.logits_rows if args.outputs_only else self.rows

    def fork(self) -> "Queue":
        """The queue for copies that run beside what follows on the main one."""
        self.side.follow(self.main)
        self._forked = True
        return self.side

    def join(self) -> None:
        """Waits for those copies."""
        if self._forked:
            self.main.follow(self.side)
