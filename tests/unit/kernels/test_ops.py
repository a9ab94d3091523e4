"""Each op alone, on every back end, against its reference. Attention, matmuls and experts have their own."""

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks
from single_ops import EPSILON, SingleOp, floats

from strata.kernels import abi
from strata.kernels.graph.program import Pass, Program
from strata.kernels.ops import activations, dense, experts, mixed_streams, recurrent, reference, streams

ROWS = 40
BATCHES = [(0, 1), (1, 6), (6, ROWS)]  # on a GPU, small and large batches take different kernels
pytestmark = pytest.mark.parametrize("name", BACKENDS)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def outputs(op, dtype=np.float32):
    return list(map(np.concatenate, zip(*(op.run((0, *rows), dtype=dtype) for rows in BATCHES), strict=True)))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=2e-4, atol=2e-5)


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


def test_a_prediction_is_the_next_router_with_its_own_norm_and_bias(name, monkeypatch):
    """The rows differ in size, so the ranking is wrong unless the norm's factor is applied."""
    pass_ops = Program.pass_ops  # a back end that holds every expert would leave predictions out
    monkeypatch.setattr(Program, "pass_ops", lambda self, kind, predicts: pass_ops(self, kind, True))
    x, op = normal(ROWS, 96) * np.logspace(-2, 2, ROWS)[:, None], SingleOp(expert_count=48, top_k=4)
    residual = op.input([x])
    for seed in range(2):
        gain, matrix, bias = normal(96, seed=seed), normal(48, 96, seed=seed) / 10, normal(48, seed=seed)
        normed = dense.norm(op.ops, residual, floats(gain))
        op.add_zero_experts(experts.gate(op.ops, normed, floats(matrix), bias=floats(bias)))
    first = next(each for each in op.finish().ops if each.type is experts.EXPERTS)
    (ids,) = outputs(op.load(name, first.values["predictions"]), np.int16)
    np.testing.assert_array_equal(
        ids, reference.gate(reference.norm(x, gain, EPSILON) @ matrix.T + bias, 4)[0]
    )


def test_activations(name):
    x, y, gain, share = 3 * normal(ROWS, 4, 128), normal(ROWS, 4, 128, seed=1), normal(64), normal(ROWS, 1)
    op, activate = SingleOp(), activations.ACTIVATE.reference
    ops, gate, up = op.ops, op.input([x]), op.input([y])
    flat_x, flat_y = x.reshape(ROWS, 1, -1), y.reshape(ROWS, 1, -1)
    normed = reference.norm(y.reshape(ROWS, -1, 64), gain, EPSILON).reshape(ROWS, 1, -1)
    cases = [
        (activations.quantize(ops, up), y),
        (activations.silu(ops, gate, 0.25), activate(flat_x / 4, 1, silu=True)),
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
        (activations.gated_mean(ops, gate, up, 4), activate(x, y)),
        (activations.gated_head_norm(ops, gate, up, floats(gain), 64, silu=False), activate(flat_x, normed)),
    ]
    op.start(name, *(out.values for out, _ in cases))
    for found, (_, expected) in zip(outputs(op), cases, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("width", [96, 2560])
def test_mixed_streams(name, width):
    x, added, op = normal(ROWS, 4, width), normal(ROWS, width), SingleOp()
    weights = normal(24, 4 * width) / width**0.5, np.array([0.5, 1.0, 1.5]), normal(24)
    rows, head = op.input([x]), (weights[0][:4], weights[1][:1], weights[2][:4])
    alone, _ = mixed_streams.read_streams(
        op.ops, rows, mixed_streams.StreamWeights(*map(floats, head), False), 20, 1e-3
    )
    read, coefficients = mixed_streams.read_streams(
        op.ops, rows, mixed_streams.StreamWeights(*map(floats, weights)), 20, 1e-3
    )
    normed = dense.norm(op.ops, read, floats(np.ones(width)))
    mixed_streams.mix_streams(op.ops, rows, op.input([added]), coefficients)
    found = outputs(
        op.start(name, alone.values, read.values, normed.values, activations.quantize(op.ops, rows).values)
    )
    expected, *shares = reference.read_streams(x, *weights, 20, EPSILON, 1e-3)
    wanted = (
        expected,
        expected,
        reference.norm(expected, 1.0, EPSILON),
        reference.mix_streams(x, added, *shares),
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)


def test_streams(name):
    x, other, added = normal(ROWS, 4, 96), normal(ROWS, 4, 96, seed=1), normal(ROWS, 1, 96)
    weights, gain, op = normal(ROWS, 4), normal(4, 96), SingleOp()
    residual = streams.Streams(op.ops, 4, 96, op.input([x]))
    residual.add(op.input([added]), op.input([weights]), input_scale=0.5, scale=2)
    normed = residual.norm(floats(gain))
    found = outputs(op.start(name, normed.values, residual.agreement(normed, op.input([other])).values))
    written = streams.STREAMS.reference(x, added, 2 * reference.sigmoid(weights / 2))
    assert_close(found[0], expected := reference.norm(written, gain, EPSILON))
    assert_close(found[1], streams.AGREEMENT.reference(expected, other))


def test_convolution_and_delta_rule(name):
    shape, op = recurrent.DeltaNet(key_heads=2, heads=4, dim=32), SingleOp()
    x, taps = normal(ROWS, shape.channels), normal(abi.TAPS, shape.channels)
    decays, strengths, rates, biases = normal(ROWS, 4), normal(ROWS, 4, seed=1), -abs(normal(4)), normal(4)
    inputs = [op.input([each]) for each in (x, decays, strengths)]
    dilated = recurrent.convolve(op.ops, inputs[0], floats(taps), "test", dilation=3, silu=False)
    out = recurrent.delta_rule(op.ops, shape, *inputs, *map(floats, (taps, rates, biases)))
    found = outputs(op.start(name, dilated.values, out.values))
    assert_close(found[0], recurrent.CONVOLVE.reference(x, taps, 3))

    mixed = reference.convolve(x, taps).reshape(ROWS, -1, 32)
    *both, values = np.split(mixed * reference.sigmoid(mixed), [2, 4], axis=1)
    queries, keys = (np.tile(each / np.linalg.norm(each, axis=-1, keepdims=True), (1, 2, 1)) for each in both)
    keeps = np.exp(rates * np.log1p(np.exp(decays + biases)))[..., None]
    assert_close(
        found[1], recurrent.DELTA.reference(queries, keys, values, keeps, reference.sigmoid(strengths))
    )


def test_the_delta_rule_with_a_decay_for_each_channel(name):
    shape, op = recurrent.DeltaNet(key_heads=3, heads=3, dim=64), SingleOp()
    x, taps, decays = normal(3, ROWS, 192), normal(3, abi.TAPS, 192), normal(ROWS, 3, 64)
    strengths, rates, biases = normal(ROWS, 3), -abs(normal(3, 1)) - 0.5, normal(3, 64) - 3
    inputs, gates = [op.input([each]) for each in x], (op.input([decays]), op.input([strengths]))
    constants = [floats(each) for each in taps], floats(rates), floats(biases)
    out = recurrent.channel_delta_rule(op.ops, shape, inputs, *gates, *constants, bound=-5)
    (found,) = outputs(op.start(name, out.values))

    mixed = np.array([reference.convolve(*each) for each in zip(x, taps, strict=True)]).reshape(
        3, ROWS, 3, 64
    )
    mixed *= reference.sigmoid(mixed)
    mixed[:2] /= np.linalg.norm(mixed[:2], axis=-1, keepdims=True)
    keeps = np.exp(-5 * reference.sigmoid(-rates * (decays + biases)))
    assert_close(found, recurrent.DELTA.reference(*mixed, keeps, reference.sigmoid(strengths)))

    # Eleven drafts, of which nine are accepted and replayed.
    assert op.run((0, 0, 24), drafts=11)[0].tobytes() == found[:24].tobytes()
    op.run((0, 13, 22), kind=Pass.KEEP)
    assert op.run((0, 22, ROWS))[0].tobytes() == found[22:].tobytes()
