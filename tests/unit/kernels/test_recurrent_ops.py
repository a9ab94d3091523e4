"""The convolution and the delta rule, against their references, in batches of every size and with drafts."""

import numpy as np
import pytest
from backends import BACKENDS
from single_ops import EPSILON, ROWS, SingleOp, assert_close, floats, normal, outputs

from strata.kernels.abi import TAPS
from strata.kernels.graph.program import Pass
from strata.kernels.ops import recurrent, reference

pytestmark = pytest.mark.parametrize("name", BACKENDS)


def test_convolution(name):
    x, taps, op = normal(ROWS, 96), normal(TAPS, 96), SingleOp()
    out = recurrent.convolve(op.ops, op.input([x]), floats(taps), "test", dilation=3, silu=False)
    assert_close(*outputs(op.start(name, out.values)), recurrent.CONVOLVE.reference(x, taps, 3))


@pytest.mark.parametrize(
    ("key_heads", "heads", "dim", "bound"), [(2, 4, 32, 0), (1, 3, 128, 0), (3, 3, 64, -5)]
)
def test_delta_rule(name, key_heads, heads, dim, bound):
    """With a bound each channel has its own decay, and the three inputs lie apart."""
    shape, op = recurrent.DeltaNet(key_heads=key_heads, heads=heads, dim=dim), SingleOp()
    x, taps, gain = normal(ROWS, shape.channels), normal(TAPS, shape.channels), normal(dim)
    decays, strengths = normal(ROWS, heads, dim if bound else 1), normal(ROWS, heads, seed=1)
    rates, biases = -abs(normal(heads, 1)) - 0.5, normal(*decays.shape[1:]) - 3
    gates, parts = normal(ROWS, heads, dim, seed=2), 3 if bound else 1
    weights = recurrent.DeltaWeights(
        taps=[floats(each) for each in np.hsplit(taps, parts)],
        rates=floats(rates),
        biases=floats(biases),
        gain=floats(gain),
        decay_bound=bound,
    )
    inputs, others = (
        [op.input([each]) for each in group] for group in (np.hsplit(x, parts), (decays, strengths, gates))
    )
    out = recurrent.delta_rule(op.ops, shape, inputs, *others, weights)
    (found,) = outputs(op.start(name, out.values))

    mixed = reference.convolve(x, taps).reshape(ROWS, -1, dim)
    *both, values = np.split(mixed * reference.sigmoid(mixed), [key_heads, 2 * key_heads], axis=1)
    queries, keys = (
        np.tile(each / np.linalg.norm(each, axis=-1, keepdims=True), (1, heads // key_heads, 1))
        for each in both
    )
    steps = decays + biases
    keeps = np.exp(bound * reference.sigmoid(-rates * steps) if bound else rates * np.log1p(np.exp(steps)))
    recalled = recurrent.DELTA.reference(queries, keys, values, keeps, reference.sigmoid(strengths))
    assert_close(found, reference.norm(recalled, gain, EPSILON) * reference.sigmoid(gates))

    # Eleven drafts in a large batch, of which nine are kept. Then one of three in a small batch.
    assert op.run((0, 0, 24), drafts=11)[0].tobytes() == found[:24].tobytes()
    op.run((0, 13, 22), kind=Pass.KEEP)
    assert op.run((0, 22, 27), drafts=3)[0].tobytes() == found[22:27].tobytes()
    op.run((0, 24, 25), kind=Pass.KEEP)
    assert op.run((0, 25, ROWS))[0].tobytes() == found[25:].tobytes()
