"""The trunk's matrix kernels are chosen by the batch's size, and all give a row the same bits."""

import numpy as np
import pytest
from backends import activation_blocks, constant, run, started
from tiny_models import random_weights
from topologies import DEVICES

from strata.kernels import native
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.program import Limits
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops.dense import matmul
from strata.kernels.ops.experts import add_experts, gate
from strata.kernels.ops.sampling import sample
from strata.kernels.quant import reference
from strata.kernels.quant.formats import F32, FORMATS
from strata.shm import segment

ROWS = 100


@pytest.mark.parametrize(
    ("columns", "shapes", "cap"),
    [
        (4608, {"BF16": 36}, 0),  # long enough for blocks to share a tile
        (4352, {"Q4_K": 40, "BF16": 1}, 0),
        (512, {"Q3_K": 2900}, 0),
        (320, {"BF16": 13000, "Q2_0": 13051, "F16": 20}, 0),  # high enough for both sizes of GEMM
        (320, {"BF16": 2900, "Q8_0": 2951, "NVFP4": 20}, 2.0),  # with a scale and a bias too
    ],
)
@pytest.mark.parametrize("name", DEVICES)
def test_a_row_has_the_same_bits_in_any_batch(name, columns, shapes, cap):
    generator = np.random.default_rng(columns)
    inputs = generator.standard_normal((ROWS, columns), np.float32)
    matrices, expected = [], []
    for type_name, rows in shapes.items():
        kind, data = FORMATS[type_name], random_weights(type_name, (rows, columns), 0.05, generator)
        tiles = np.empty(kind.tiled_bytes(rows, columns), np.uint8)
        native.host().tile_matrix(kind.id, native.address(data), rows, columns, native.address(tiles))
        scale, bias = np.float32([1.5]), generator.standard_normal(rows, np.float32)
        epilogue = (constant(scale), constant(bias), cap) if cap else ()
        matrices.append(Matrix(constant(tiles), kind, rows, columns, *epilogue))
        product = reference.matmul(kind, data.reshape(rows, -1), inputs[:1])
        expected.append(cap * np.tanh((product * scale + bias) / cap) if cap else product)

    trace = Trace(Limits(ROWS, 64, 1, 1), experts=1, top_k=1, epsilon=0)
    zeros = Operand(constant(np.zeros((ROWS, 32), np.float32)), 32, None)
    add_experts(trace, zeros, zeros, gate(trace, zeros, zeros.values), ExpertShape(F32, F32, 32, 32))
    outs = matmul(trace, Operand(constant(inputs), columns, constant(activation_blocks(inputs))), *matrices)
    sample(trace, Rows(zeros.values, 32))
    program = trace.finish()
    backend = started(
        "auto" if name == "cpu" else name, program, segment.private(program.experts.total_bytes)
    )

    def products(rows):
        run(backend, rows)
        return [
            backend.read(backend.address_of(out.values), 4 * rows * out.width).view(np.float32)
            for out in outs
        ]

    whole = products(ROWS)
    for rows in (1, 2, 3, 8, 13, 50):
        for found, wide in zip(products(rows), whole, strict=True):
            assert found.tobytes() == wide[: len(found)].tobytes(), f"{rows} rows"
    for matrix, found, (exact,) in zip(matrices, whole, expected, strict=True):
        # A GPU rounds the inputs of BF16, and adds Q3_K's groups in pairs.
        error = {"BF16": 0.03, "Q3_K": 1e-5}.get(matrix.format.name, 0) if name == "cuda" else 0
        np.testing.assert_allclose(found[: matrix.rows], exact, rtol=0, atol=error + 1e-6 * cap)
