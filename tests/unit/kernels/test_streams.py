"""The ops of residuals with several streams, against their references and in batches of every size."""

import numpy as np
import pytest
from backends import BACKENDS
from single_ops import EPSILON, ROWS, SingleOp, assert_close, floats, normal, outputs, random_matrix

from strata.kernels.ops import activations, dense, mixed_streams, reference, streams
from strata.kernels.ops.gated_read import GateWeights, gated_read

pytestmark = pytest.mark.parametrize("name", BACKENDS)


def outputs_in_any_batch(op):
    found = outputs(op)
    for start, end in ((0, ROWS), (3, 14)):
        for each, wanted in zip(op.run((0, start, end)), found, strict=True):
            assert each.tobytes() == wanted[start:end].tobytes()
    return found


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


@pytest.mark.parametrize(
    ("count", "width", "rank", "types", "tolerance"),
    [
        (4, 512, 320, ("BF16", "BF16", "BF16"), 0.03),
        (4, 352, 64, ("Q8_0", "BF16", "Q4_0"), 0.06),
        (2, 2848, 32, ("F32", "F32", "F16"), 1e-4),
    ],
)
def test_gated_read(name, count, width, rank, types, tolerance):
    x, added = normal(ROWS, count, width) * np.logspace(-1, 1, count)[:, None], normal(ROWS, 1, width)
    logits, gain, op, columns = normal(ROWS, count), normal(count, width), SingleOp(), count * width
    down, inject, up = (
        random_matrix(types[0], rank, columns, count / columns**0.5),
        random_matrix(types[1], count, columns, 1 / columns**0.5, bias=np.arange(16)),
        random_matrix(types[2], columns, rank, 1 / rank**0.5),
    )
    residual = streams.Streams(op.ops, count, width, op.input([x]))
    residual.add(op.input([added]), op.input([logits]), input_scale=0.5, scale=2)
    out, shares = gated_read(op.ops, residual, GateWeights(floats(gain), down[0], up[0], inject[0]))
    after = activations.quantize(op.ops, residual.rows)
    found = outputs_in_any_batch(op.start(name, out.values, shares.values, after.values, out.blocks))

    written = reference.write_streams(x, added, 2 * reference.sigmoid(logits / 2))
    expected = reference.gated_read(written, gain, down[1], up[1], EPSILON)
    np.testing.assert_allclose(found[0], expected, atol=tolerance)
    normed = reference.norm(written, gain, EPSILON).reshape(ROWS, -1)
    np.testing.assert_allclose(found[1], normed @ inject[1].T + np.arange(count), atol=tolerance)
    assert_close(found[2], written)


@pytest.mark.parametrize("width", [96, 2560])
def test_mixed_streams(name, width):
    x, added, op = normal(ROWS, 4, width), normal(ROWS, width), SingleOp()
    weights = normal(24, 4 * width) / width**0.5, np.array([0.5, 1.0, 1.5]), normal(24)
    rows, head = op.input([x]), (weights[0][:4], weights[1][:1], weights[2][:4])
    read, coefficients = mixed_streams.read_streams(
        op.ops, rows, mixed_streams.StreamWeights(*map(floats, weights)), 20, 1e-3
    )
    normed = dense.norm(op.ops, read, floats(np.ones(width)))
    mixed_streams.mix_streams(op.ops, rows, op.input([added]), coefficients)
    last, _ = mixed_streams.read_streams(
        op.ops, rows, mixed_streams.StreamWeights(*map(floats, head), False), 20, 1e-3
    )
    mixed_streams.mix_streams(op.ops, rows, op.input([added]), coefficients)
    after = activations.quantize(op.ops, rows)
    found = outputs_in_any_batch(op.start(name, read.values, normed.values, last.values, after.values))

    expected, *shares = reference.read_streams(x, *weights, 20, EPSILON, 1e-3)
    mixed = reference.mix_streams(x, added, *shares)
    wanted = (
        expected,
        reference.norm(expected, 1.0, EPSILON),
        reference.read_streams(mixed, *weights, 20, EPSILON, 1e-3)[0],
        reference.mix_streams(mixed, added, *shares),
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)
