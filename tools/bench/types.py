"""Times the CPU's expert kernel from RAM for each weight type, in turns with a loop that only reads."""

import ctypes
import statistics
import time
from collections.abc import Callable

import numpy as np

from strata.kernels import native
from strata.kernels.cpu.backend import describe
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.offload.exchange import SPIN_NS
from strata.kernels.quant.formats import FORMATS, Format
from strata.pipeline.launch import machine
from strata.shm import segment
from strata.shm.segment import Bytes
from strata.tools.bench.random_weights import random_weights
from strata.tools.tables import percent, print_table

_HIDDEN, _WIDTH = 2048, 768
_REPEATS = 3


def run(isa: str, mebibytes: int) -> None:
    library, host = native.cpu_kernels(isa), machine.probe()
    arena = segment.private(mebibytes << 20)
    arena[:] = 0  # untouched pages would all be one page
    pool = library.machine_create(host.usable_cores, SPIN_NS, None)
    try:
        lines = [_measure(library, pool, arena, kind) for kind in FORMATS.values()]
    finally:
        library.machine_destroy(pool)
    title = f"{host.cpu}; {describe(isa, host.usable_cores)}; one row, experts of {_HIDDEN} x {_WIDTH}"
    print_table(("type", "bits", "G weights/s", "GB/s", "RAM limit, GB/s", "share"), lines, title)


def _measure(library: ctypes.CDLL, pool: int, arena: Bytes, kind: Format) -> tuple[str, ...]:
    generator, shape = np.random.default_rng(0), ExpertShape(kind, kind, _HIDDEN, _WIDTH)
    layer = ctypes.byref(ExpertLayout(1, 1, [shape]).native_layers()[0])
    weights = random_weights(kind.name, (_WIDTH, _HIDDEN), 0.02, generator)  # serves as all three matrices
    blobs = arena[: arena.nbytes - arena.nbytes % shape.blob_bytes].reshape(-1, shape.blob_bytes)
    start, row = native.address(arena), generator.standard_normal(_HIDDEN, np.float32)
    for target in range(start, start + 3 * weights.nbytes, weights.nbytes):
        native.host().tile_matrix(kind.id, native.address(weights), _WIDTH, _HIDDEN, target)
    blobs[1:] = blobs[0].copy()

    limits, rates = [], []
    for _ in range(_REPEATS):
        limits.append(_rate(arena.nbytes, library.probe_reading, pool, start, arena.nbytes >> 20))
        arguments = (pool, layer, start, len(blobs), native.address(row))
        rates.append(_rate(blobs.nbytes, library.probe_experts, *arguments))
    limit, rate = statistics.median(limits), statistics.median(rates)
    bits = 8 * kind.block_bytes / kind.block_weights
    figures = (f"{bits:.2f}", f"{8 * rate / bits:.0f}", f"{rate:.1f}", f"{limit:.1f}")
    return kind.name, *figures, percent(rate, limit)


def _rate(size: int, action: Callable[..., object], *arguments: object) -> float:
    """In GB/s."""
    start = time.perf_counter_ns()
    action(*arguments)
    return size / (time.perf_counter_ns() - start)
