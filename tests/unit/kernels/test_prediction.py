"""While the residual stays as it is, a layer predicts the very experts that the next one chooses."""

import numpy as np
import pytest
from backends import BACKENDS, constant
from single_ops import EPSILON, ROWS, SingleOp, floats, normal, outputs, random_matrix

from strata.kernels.abi import SIGMOID_SCORING
from strata.kernels.graph.program import Program
from strata.kernels.ops import dense, experts, mixed_streams, reference, streams
from strata.kernels.ops.gated_read import GateWeights, gated_read

pytestmark = pytest.mark.parametrize("name", BACKENDS)


@pytest.fixture
def op(monkeypatch):
    pass_ops = Program.pass_ops  # a back end that holds every expert would leave predictions out
    monkeypatch.setattr(Program, "pass_ops", lambda self, kind, predicts: pass_ops(self, kind, True))
    return SingleOp(expert_count=48, top_k=4)


def start(op, name, routing):
    first = next(each for each in op.finish().ops if each.type is experts.EXPERTS)
    return op.load(name, first.values["predictions"], routing.ids)


def right_share(op):
    predicted, chosen = op.run((0, 0, ROWS), dtype=np.int16)
    return (predicted[:, :, None] == chosen[:, None]).any(axis=2).mean()


def assert_learns_the_next_read(op):
    assert right_share(op) < 0.7
    for position in range(24):
        op.run((0, position, position + 1))
    assert right_share(op) > 0.9


def test_the_next_router_has_its_own_norm_and_biases(name, op):
    """The rows differ in size, so the ranking is wrong unless the norm's factor is applied."""
    x = normal(ROWS, 96) * np.logspace(-2, 2, ROWS)[:, None]
    residual, rule = op.input([x]), experts.RoutingRule(SIGMOID_SCORING)
    for seed in range(2):
        gain, matrix, biases = (
            normal(96, seed=seed),
            normal(48, 96, seed=seed) / 10,
            normal(2, 48, seed=seed) / 4,
        )
        normed = dense.norm(op.ops, residual, floats(gain))
        routing = experts.gate(op.ops, normed, floats(matrix), floats(biases[0]), floats(biases[1]), rule)
        op.add_zero_experts(routing)
    ids, _ = outputs(start(op, name, routing), np.int16)
    scores = reference.sigmoid(reference.norm(x, gain, EPSILON) @ matrix.T + biases[0]) + biases[1]
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :4])


def test_experts_that_the_token_chooses_are_all_predicted(name, op):
    tables = np.random.default_rng(0).integers(48, size=(2, 1, 4), dtype=np.int16)  # every row has token 0
    for table in tables:
        x = op.input([normal(ROWS, 96)])
        op.add_zero_experts(
            routing := experts.gate(op.ops, x, floats(normal(48, 96)), by_token=constant(table))
        )
    assert (outputs(start(op, name, routing), np.int16)[0] == tables[1]).all()


@pytest.mark.parametrize("is_matmul", [False, True])
def test_a_gated_read_is_predicted_with_its_own_gains_and_usual_gates(name, is_matmul, op):
    residual = streams.Streams(op.ops, 4, 96, op.input([normal(ROWS, 4, 96)]))
    for seed in range(2):
        down, inject = (random_matrix("F32", rows, 384, 0.1, seed)[0] for rows in (32, 4))
        up, _ = random_matrix("F32", 384, 32, 0.05, seed, bias=5 * normal(384, seed=seed) - 3)
        x, _ = gated_read(op.ops, residual, GateWeights(floats(normal(384, seed=seed + 2)), down, up, inject))
        router, weights = random_matrix("BF16", 48, 96, 0.1, seed)
        op.add_zero_experts(routing := experts.gate(op.ops, x, router if is_matmul else floats(weights)))
    assert_learns_the_next_read(start(op, name, routing))


def test_mixed_streams_are_predicted_with_the_usual_mixes_and_shares(name, op):
    """The two mixes each move the streams about, and the last read takes only one."""
    residual, nothing = op.input([normal(ROWS, 4, 96)]), op.input([np.zeros((ROWS, 96))])
    for number, order in enumerate(([1, 2, 3, 0], [0, 2, 1, 3], [0, 1, 2, 3])):
        biases = 8 * np.concatenate([2 * np.eye(4)[number] - 1, np.zeros(4), np.eye(4)[order].ravel()])
        weights = mixed_streams.StreamWeights(*map(floats, (normal(24, 384) / 100, np.ones(3), biases)))
        x, coefficients = mixed_streams.read_streams(op.ops, residual, weights, 20, 1e-6)
        if number != 1:
            x = dense.norm(op.ops, x, floats(normal(96, seed=number)))
            op.add_zero_experts(routing := experts.gate(op.ops, x, floats(normal(48, 96, seed=number))))
        mixed_streams.mix_streams(op.ops, residual, nothing, coefficients)
    assert_learns_the_next_read(start(op, name, routing))
