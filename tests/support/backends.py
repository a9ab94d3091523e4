"""Runs small hand-made programs on a back end, inside the test's own process."""

import numpy as np
import pytest

from strata.kernels import abi, native
from strata.kernels.cpu.backend import CpuBackend
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import Exchange, ExchangeLayout
from strata.kernels.quant import reference
from strata.model.expert_loader import open_expert_files
from strata.shm import segment

BACKENDS = [*native.supported_isas(), pytest.param("cuda", marks=pytest.mark.gpu)]
BLOCK = abi.dtype(abi.ActivationBlock)


def activation_blocks(rows):
    codes, scales = reference.quantize(rows)
    blocks = np.zeros(scales.shape, BLOCK)
    blocks["codes"], blocks["scale"] = codes, scales
    blocks["scaled_sum"] = scales * codes.sum(axis=-1).astype(np.float32)
    blocks["half_sums"] = codes.reshape(*scales.shape, 2, 16).sum(axis=-1)
    return blocks


def constant(array):
    array = np.ascontiguousarray(array)
    return Buffer(Region.WEIGHTS, array.nbytes, lambda: array)


def open_backend(name, program):
    if name == "cuda":
        from strata.kernels.cuda.backend import CudaBackend

        return CudaBackend(program, 0)
    return CpuBackend(program, name, threads=2, spin=False)


def started(name, program, blobs):
    """A back end that holds every expert, and so needs no planner."""
    return started_with_exchange(name, program, blobs)[0]


def started_with_exchange(name, program, blobs):
    backend = open_backend(name, program)
    layout = ExchangeLayout(program.experts, program.limits.rows, alone=False)
    exchange = Exchange(layout, segment.private(layout.total_bytes), spin=False, patience_s=5)
    backend.share(exchange)
    backend.load()
    backend.start(
        exchange, segment.private(0), Workspace(program, blobs.nbytes), packed_offsets(program.experts)
    )
    backend.write(backend.cache_address, blobs)
    return backend, exchange


def packed_offsets(layout):
    sizes = np.repeat([shape.blob_bytes for shape in layout.shapes], layout.experts).astype(np.int64)
    return np.cumsum(sizes) - sizes


def read_blobs(weights, layout):
    """Every expert of a model file, in the order of the keys."""
    blobs = np.zeros(layout.total_bytes, np.uint8)
    open_expert_files(weights, layout).read_all(
        packed_offsets(layout), lambda at, blob: np.copyto(blobs[at:][: len(blob)], blob)
    )
    return blobs


def run(backend, rows, outputs=0):
    backend.batch.seal(rows, outputs, 1)
    backend.prepare(rows)
    backend.run()
