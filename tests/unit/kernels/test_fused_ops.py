"""A GPU fuses ops in small batches only, and a row must get the same bits either way."""

import numpy as np
import pytest
from backends import constant
from single_ops import SingleOp, floats
from tiny_models import random_weights

from strata.kernels import native
from strata.kernels.graph.trace import Matrix
from strata.kernels.ops import activations, dense, experts
from strata.kernels.quant.formats import FORMATS

ROWS = 40


def random_matrix(type_name, rows, columns, generator):
    kind, data = FORMATS[type_name], random_weights(type_name, (rows, columns), 0.05, generator)
    tiles = np.empty(kind.tiled_bytes(rows, columns), np.uint8)
    native.host().tile_matrix(kind.id, native.address(data), rows, columns, native.address(tiles))
    return Matrix(constant(tiles), kind, rows, columns)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 2880, 4352])  # part of a span; a short last one; over sixteen
def test_norms_and_activations_keep_their_bits_inside_the_next_op(width):
    generator = np.random.default_rng(width)
    test = SingleOp(rows=ROWS, expert_count=20, top_k=3)
    ops = test.ops
    x, y, row_gate = (
        test.input(3 * generator.standard_normal((1, ROWS, each))) for each in (width, width, 1)
    )
    gain = floats(generator.standard_normal(width))
    matrices = [random_matrix(name, rows, width, generator) for name, rows in (("Q8_0", 300), ("Q4_0", 20))]
    outputs = []
    for make in (
        lambda: dense.norm(ops, x, gain),
        lambda: activations.quantize(ops, x),
        lambda: activations.swiglu(ops, x, y, row_gate, limit=4),
        lambda: activations.geglu(ops, x, y),
        lambda: activations.sigmoid_gate(ops, x, y),
    ):
        operand = make()
        outputs += [
            operand.values,
            operand.blocks,
            *(out.values for out in dense.matmul(ops, operand, *matrices)),
        ]
    by_head = random_matrix("Q8_0", width // 32 * 48, 32, generator)
    outputs.append(dense.head_matmul(ops, operand, by_head).values)
    normed = dense.norm(ops, x, gain)
    router = floats(0.05 * generator.standard_normal((20, width)))
    routing = experts.gate(ops, normed, router, floats(generator.standard_normal(20)))
    test.add_zero_experts(routing)
    test.start("cuda", *outputs, normed.values, normed.blocks, routing.ids, routing.weights)

    whole = test.run((0, 0, ROWS), dtype=np.uint8)
    for rows in (1, 2, 3, 7):
        for number, (found, wide) in enumerate(
            zip(test.run((0, 0, rows), dtype=np.uint8), whole, strict=True)
        ):
            assert np.array_equal(found, wide[:rows]), f"output {number} of {rows} rows"
