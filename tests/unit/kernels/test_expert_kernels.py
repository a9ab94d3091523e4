"""Every back end gives an expert's rows the reference's bits."""

import functools
from fractions import Fraction

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks, constant, run, started
from oracle import dequantize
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
    return started(name, program, arena), program.ops[1].values["products"]


@pytest.mark.parametrize("case_name", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_expert_rows_have_the_bits_of_the_reference(name, case_name):
    shape, weights, rows, expected = case(case_name)
    # The batch opens with expert 39's rows, so its first n rows are n rows of one expert.
    # The whole batch gives expert e its e + 1 rows.
    sizes = range(1, MOST_ROWS + 1)
    routes = np.concatenate([np.full(size, size - 1) for size in reversed(sizes)])
    sources = np.arange(len(routes)) % MOST_ROWS
    backend, products = expert_backend(name, shape, weights, rows[sources], routes)
    for count in [*sizes, len(routes)]:
        backend.prepare(count)
        backend.write(backend.address_of(products), np.zeros((count, shape.hidden), np.float32))
        run(backend, count)
        found = backend.read(backend.address_of(products), 4 * count * shape.hidden).view(np.uint32)
        np.testing.assert_array_equal(
            found, expected[sources[:count]].view(np.uint32).ravel(), f"{count} rows"
        )


@pytest.mark.parametrize("type_name", FORMATS)
def test_the_reference_is_close_to_plain_arithmetic(type_name):
    _, weights, rows, expected = case(type_name)
    gate, up, down = (dequantize(part.data, type_name) for part in weights)
    x = rows[8:].astype(np.float64)
    plain = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    error = np.linalg.norm(expected[8:] - plain) / np.linalg.norm(plain)
    assert error < (0.02 if FORMATS[type_name].quantized else 1e-5)


def test_fma_rounds_once():
    # The exact result lies just above a float32 tie, on which float64 arithmetic would land.
    a, c = np.float32(1 + 2**-12), np.float32(2**-60)
    assert Fraction(float(a)) ** 2 == 1 + Fraction(1, 2**11) + Fraction(1, 2**24)
    assert reference.fma(a, a, c) == np.float32(1 + 2**-11 + 2**-23)
    assert np.float32(float(a) * float(a) + float(c)) == np.float32(1 + 2**-11)
