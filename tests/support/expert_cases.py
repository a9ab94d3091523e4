"""Experts of every type with their reference answers, and a back end that computes them."""

import functools

import numpy as np
from backends import activation_blocks, constant, started
from tiny_models import random_weights

from strata.kernels import abi, native
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.program import Limits
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import experts
from strata.kernels.ops.sampling import sample
from strata.kernels.quant import reference
from strata.kernels.quant.formats import FORMATS
from strata.shm import segment

EXPERTS = MOST_ROWS = 40


# Gate, up and down types, the activation and its limit, and whether there are biases and scales.
CASES = {name: ((name,) * 3, abi.SWIGLU, 0, False) for name in FORMATS} | {
    "clamped, with biases": (("MXFP4",) * 3, abi.SHIFTED_SWIGLU, 1.5, True),
    "GELU": (("NVFP4", "NVFP4", "F16"), abi.GEGLU, 0, True),
    "gate and up of two types": (("IQ2_S", "Q4_K", "Q6_K"), abi.SWIGLU, 0, False),
    "two types, with biases": (("Q8_0", "Q4_0", "Q5_0"), abi.SWIGLU, 2.0, True),
}


@functools.cache
def case(case_name):
    """The shape, weights, input rows and the reference's answer. All experts are alike."""
    type_names, activation, limit, extras = CASES[case_name]
    kinds, generator = [FORMATS[name] for name in type_names], np.random.default_rng(1)
    # Small blocks make short last spans.
    hidden, width = {256: (512, 256), 64: (384, 320)}.get(kinds[0].block_weights, (352, 288))
    weights = [
        reference.Weights(
            kind,
            random_weights(kind.name, size, 0.08, generator),
            *((generator.uniform(0.5, 2), generator.standard_normal(size[0], np.float32)) if extras else ()),
        )
        for kind, size in zip(kinds, [(width, hidden), (width, hidden), (hidden, width)], strict=True)
    ]
    shape = ExpertShape(kinds[0], kinds[2], hidden, width, kinds[1], activation, limit, *[(extras,) * 3] * 2)
    rows = generator.standard_normal((MOST_ROWS, hidden), np.float32)
    rows[1] = 0
    rows[2, :64] *= 1e-19  # under the quantizer's floor
    rows[3] *= 300  # saturates the exponential
    rows[4] = np.sign(rows[4])  # the largest integer sums
    rows[5] = np.round(rows[5] * 30).clip(-126, 126) + 0.5  # ties, as the scale is 1
    rows[5, ::32] = 127
    rows[6] *= 1e-20  # subnormal products
    return shape, weights, rows, reference.expert(*weights, rows, activation, limit)


def tiled(matrix, first, rows):
    columns = matrix.data.shape[1] // matrix.format.block_bytes * matrix.format.block_weights
    tiles = np.empty(matrix.format.tiled_bytes(rows, columns), np.uint8)
    source = native.address(matrix.data[first:])
    native.host().tile_matrix(matrix.format.id, source, rows, columns, native.address(tiles))
    return tiles


def blob_of(shape, weights):
    strips = [tiled(matrix, first, 32) for first in range(0, shape.width, 32) for matrix in weights[:2]]
    blob = np.resize(np.concatenate([*strips, tiled(weights[2], 0, shape.hidden)]), shape.blob_bytes)
    for matrix, scale_at, bias_at in zip(weights, shape.scale_offsets, shape.bias_offsets, strict=True):
        if bias_at:
            blob[scale_at:].view(np.float32)[0] = matrix.scale
            blob[bias_at:].view(np.float32)[: len(matrix.bias)] = matrix.bias
    return blob


def expert_backend(name, shape, weights, inputs, routes):
    trace = Trace(Limits(len(inputs), 64, 1, 1), EXPERTS, top_k=1, epsilon=0)
    one_hot = np.eye(64, dtype=np.float32)
    chooser = Operand(constant(one_hot[routes]), 64, None)
    routing = experts.gate(trace, chooser, constant(one_hot[:EXPERTS]))
    x = Rows(constant(np.zeros_like(inputs)), shape.hidden)
    experts.add_experts(
        trace, x, Operand(constant(inputs), shape.hidden, constant(activation_blocks(inputs))), routing, shape
    )
    sample(trace, x)
    program = trace.finish()
    arena = segment.private(program.experts.total_bytes)
    arena.reshape(EXPERTS, -1)[:] = blob_of(shape, weights)
    return started(name, program, arena), x.values
