"""Plans a program's CUDA launches against a queue that only records. It needs no GPU."""

import ctypes
import math
from dataclasses import dataclass

from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module
from strata.kernels.graph.op import Runtime
from strata.kernels.graph.program import Limits
from strata.kernels.graph.waves import NO_WAVES, Waves

LIMITS = Limits(rows=16384, context=262144, slots=8, pages=8192, mtp=True, resident_pages=64)
SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024}  # the least that any card of that generation or later has


@dataclass(frozen=True)
class Launch:
    module: Module
    kernel: str
    grid: tuple[int, ...]
    threads: int
    argument_sizes: tuple[int, ...]
    shared_bytes: int


class RecordingQueue:
    def __init__(self, launches):
        self._launches = launches

    def launch(self, module, kernel, grid, threads, *arguments, shared_bytes=0):
        sizes = tuple(4 if isinstance(value, int) else ctypes.sizeof(value) for value in arguments)
        grid = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        self._launches.add(Launch(module, kernel, grid, threads, sizes, shared_bytes))

    def end_overlap(self):
        pass

    def follow(self, other):
        pass

    follow_mark = mark = follow


def planned_launches(target):
    """The distinct launches of every pass and capacity, with a full expert cache and with a partial one."""
    program, launches = target.program, set()
    queues = [RecordingQueue(launches) for _ in range(3)]
    for power in range(math.ceil(math.log2(program.limits.rows)) + 1):
        capacity = program.capacity(1 << power)
        supply = {Runtime.MAX_ENTRIES: capacity * program.experts.top_k}.get
        for kind in program.passes:
            for can_miss in (False, True):
                ops = [(op.type, op.bind(id, supply)) for op in program.pass_ops(kind, predicts=can_miss)]
                waves = Waves(2, 2) if can_miss and capacity == 4096 else NO_WAVES
                Launcher(target, queues, capacity, can_miss, 1, 1, waves).launch_pass(1, ops)
    return launches
