"""Each op alone, on every back end, against its reference. The larger ones have files of their own."""

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks
from single_ops import EPSILON, ROWS, SingleOp, assert_close, floats, normal, outputs

from strata.kernels import abi
from strata.kernels.ops import activations, dense, experts, reference

pytestmark = pytest.mark.parametrize("name", BACKENDS)


@pytest.mark.parametrize("width", [32, 2880])
def test_norm(name, width):
    x, gain, op = normal(ROWS, width) * np.logspace(-4, 3, ROWS)[:, None], normal(width), SingleOp()
    out = dense.norm(op.ops, op.input([x]), floats(gain))
    values, blocks = outputs(op.start(name, out.values, out.blocks), np.uint8)
    assert_close(values.view(np.float32), dense.NORM.reference(x, gain, EPSILON))
    expected = activation_blocks(values.view(np.float32))
    for field in ("codes", "scale", "scaled_sum", "half_sums"):
        np.testing.assert_array_equal(blocks.view(abi.dtype(abi.ActivationBlock))[field], expected[field])


@pytest.mark.parametrize(("count", "top_k"), [(5, 5), (48, 4), (160, 8)])
def test_gate(name, count, top_k):
    x, matrix, bias = normal(ROWS, 96), normal(count, 96) / 10, normal(count)
    matrix[3], bias[3] = matrix[1], bias[1]  # a tie, which the lower id wins
    bias[7::32] += 9  # on a GPU, these all belong to one lane
    op = SingleOp(expert_count=count, top_k=top_k)
    routing = experts.gate(op.ops, op.input([x]), floats(matrix), bias=floats(bias))
    op.add_zero_experts(routing)
    ids, weights = outputs(op.start(name, routing.ids, routing.weights), np.uint8)
    expected = experts.GATE.reference((x[:, None] * matrix).sum(axis=-1) + bias, top_k)
    np.testing.assert_array_equal(ids.view(np.int16), expected[0])
    assert_close(weights.view(np.float32), expected[1])


@pytest.mark.parametrize(("count", "groups", "kept", "normalizes"), [(48, 1, 1, False), (160, 8, 3, True)])
def test_sigmoid_gate(name, count, groups, kept, normalizes):
    x, matrix, bias = normal(ROWS, 96), normal(count, 96) / 10, normal(count) / 10
    op, rule = (
        SingleOp(expert_count=count, top_k=8),
        experts.RoutingRule(abi.SIGMOID_SCORING, normalizes, groups, kept),
    )
    routing = experts.gate(op.ops, op.input([x]), floats(matrix), selection_bias=floats(bias), rule=rule)
    op.add_zero_experts(routing)
    ids, weights = outputs(op.start(name, routing.ids, routing.weights), np.uint8)
    expected_ids, expected = reference.sigmoid_gate(x @ matrix.T, 8, bias, groups, kept)
    np.testing.assert_array_equal(ids.view(np.int16), expected_ids)
    assert_close(weights.view(np.float32), expected / expected.sum(axis=1, keepdims=True) ** normalizes)


def test_add_norm(name):
    x, added, gain, op = normal(ROWS, 2880), 9 * normal(ROWS, 2880, seed=1), normal(2880), SingleOp()
    rows = op.input([x])
    dense.add_norm(op.ops, rows, op.input([added]), floats(gain), floats([0.7]))
    out = activations.quantize(op.ops, rows)
    assert_close(*outputs(op.start(name, out.values)), (x + reference.norm(added, gain, EPSILON)) * 0.7)


def test_activations(name):
    x, y, share = 3 * normal(ROWS, 4, 128), normal(ROWS, 4, 128, seed=1), normal(ROWS, 1)
    op, activate = SingleOp(), activations.ACTIVATE.reference
    ops, gate, up = op.ops, op.input([x]), op.input([y])
    flat_x, flat_y = x.reshape(ROWS, 1, -1), y.reshape(ROWS, 1, -1)
    cases = [
        (activations.quantize(ops, up), y),
        (activations.swiglu(ops, gate, up), activate(flat_x, flat_y, silu=True)),
        (
            activations.swiglu(ops, gate, up, op.input([share])),
            activate(flat_x, flat_y, silu=True) * reference.sigmoid(share),
        ),
        (
            activations.geglu(ops, gate, up),
            x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * y,
        ),
        (
            activations.swiglu(ops, gate, up, limit=1.5),
            activate(flat_x.clip(max=1.5), flat_y.clip(-1.5, 1.5), silu=True),
        ),
        (activations.stream_mean(ops, up, 4), y.mean(axis=1)),
        (activations.sigmoid_gate(ops, gate, up), activate(flat_x, flat_y)),
    ]
    op.start(name, *(out.values for out, _ in cases))
    for found, (_, expected) in zip(outputs(op), cases, strict=True):
        assert_close(found, expected)
