"""Attention alone, on every back end: against its reference, and with the same bits in any batch."""

import dataclasses
import functools
from itertools import pairwise

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks
from single_ops import EPSILON, SingleOp, floats
from topologies import DEVICES

from strata.kernels import abi
from strata.kernels.ops import reference
from strata.kernels.ops.attention import ATTENTION, Attention, AttentionShape
from strata.kernels.ops.indexer import INDEX
from strata.kernels.ops.rope import ANGLES, Rope, Yarn, rotation

LENGTH, SLOTS, INDEX_DIM = 520, 3, 32
PLAIN = AttentionShape(
    heads=4, kv_heads=2, head_dim=64, scale=0.15, rope_base=1e4, rope_dims=64, adjacent_pairs=False
)
SHAPES = {
    "dense": {"heads": 12, "kv_heads": 1, "rope_dims": 32, "adjacent_pairs": True},
    "window": {"heads": 16, "window": 128, "yarn": Yarn(8, 64)},  # these two also have sinks
    "short window": {
        "heads": 6,
        "head_dim": 32,
        "rope_dims": 32,
        "window": 34,
    },  # the fullest ring of 2 pages
    "wide": {
        "head_dim": 512,
        "rope_dims": 512,
        "scale": 0.05,
        "norm_values": True,
    },  # its keys are its values
    "sparse": {"rope_dims": 32, "budget": 24},
}


class Layer:
    def __init__(self, kind, int8):
        self.shape = shape = dataclasses.replace(PLAIN, **SHAPES[kind])
        self._int8, normal = int8, np.random.default_rng(0).standard_normal
        self.queries = normal((SLOTS, LENGTH, shape.heads, shape.head_dim))
        self.keys, values = 2 * normal((2, SLOTS, LENGTH, shape.kv_heads, shape.head_dim))
        self.values = self.keys if shape.norm_values else values
        self.gains = 1 + 0.2 * normal((2, shape.head_dim))
        self.sinks = 3 + 2 * normal(shape.heads) if shape.window else None
        self.index_queries = normal((SLOTS, LENGTH, 16, INDEX_DIM))
        self.index_keys, self.index_gains = normal((SLOTS, LENGTH, INDEX_DIM)), normal((2, INDEX_DIM))

    def trace(self):
        op = SingleOp(rows=LENGTH, context=1024, slots=SLOTS, int8_kv=self._int8)
        attention, keys, chosen = Attention(op.ops, self.shape, 1), op.input(self.keys), None
        if self.shape.budget:
            inputs = op.input(self.index_queries), op.input(self.index_keys)
            chosen = attention.choose(*inputs, *map(floats, self.index_gains))
        return op, attention.attend(
            op.input(self.queries),
            keys,
            keys if self.values is self.keys else op.input(self.values),
            *map(floats, self.gains),
            sinks=None if self.sinks is None else floats(self.sinks),
            chosen=chosen,
        )

    def start(self, name):
        op, out = self.trace()
        return op.start("auto" if name == "cpu" else name, out.values, out.blocks)

    def expected(self, slot):
        shape = self.shape
        angles = ANGLES.reference(np.arange(LENGTH), 2 * np.pi * shape.rope.turns_per_position())
        angles *= shape.yarn.applied_magnitude if shape.yarn else 1

        def turned(heads, gain, angles=angles):
            return reference.rotate(reference.norm(heads, gain, EPSILON), angles, shape.adjacent_pairs)

        mask = reference.causal_mask(LENGTH, shape.window)
        if shape.budget:
            pooled = self.index_keys[slot].reshape(-1, abi.BLOCK, INDEX_DIM).mean(axis=1, keepdims=True)
            block_keys = turned(pooled, self.index_gains[1], angles[:: abi.BLOCK])[:, 0]
            mask = INDEX.reference(
                turned(self.index_queries[slot], self.index_gains[0]), block_keys, shape.budget
            )
        queries, keys = map(turned, (self.queries[slot], self.keys[slot]), self.gains)
        values = reference.norm(self.values[slot], 1, EPSILON) if shape.norm_values else self.values[slot]
        return ATTENTION.reference(queries, keys, values, shape.scale, mask, self.sinks).reshape(LENGTH, -1)


layer_of = functools.cache(Layer)


def state(op, slot, positions):
    return op.backend.digests(slot, op.pages(slot), positions)


@functools.cache
def in_one_batch(name, kind, int8):
    """The rows of the last slot, and its state."""
    op = layer_of(kind, int8).start(name)
    return op.run((SLOTS - 1, 0, LENGTH)), state(op, SLOTS - 1, LENGTH)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("name", DEVICES)
def test_attention_agrees_with_its_reference(name, kind, int8):
    (found, blocks), _ = in_one_batch(name, kind, int8)
    expected = layer_of(kind, int8).expected(SLOTS - 1)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Keys in fp16 now and then swap two blocks whose scores are nearly tied.
    assert np.quantile(errors, 0.97 if kind == "sparse" else 1) < (3e-2 if int8 else 3e-3)
    codes = blocks.view(abi.dtype(abi.ActivationBlock))["codes"]
    np.testing.assert_array_equal(codes, activation_blocks(found)["codes"])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("name", BACKENDS)
def test_no_batch_changes_a_bit(name, kind, int8):
    """Chunks of many lengths, beside other sequences, in a slot that was used before."""
    (expected, _), expected_state = in_one_batch("cuda" if name == "cuda" else "cpu", kind, int8)
    op, own = layer_of(kind, int8).start(name), SLOTS - 1
    op.run((own, 0, 70))
    cuts, others = [0, 1, 4, 33, 128, 129, 193, 200, 449, 457, LENGTH], [0, 0]
    for turn, (start, end) in enumerate(pairwise(cuts)):
        before, after = (0, 0) if turn in (0, 1, 4) else (37 * turn % 50, 3 * (turn % 2))
        segments = [(0, others[0], others[0] + before), (own, start, end), (1, others[1], others[1] + after)]
        found, _ = op.run(*(each for each in segments if each[2] > each[1]))
        assert found[before:][: end - start].tobytes() == expected[start:end].tobytes(), f"from {start}"
        others = [others[0] + before, others[1] + after]
    assert state(op, own, LENGTH) == expected_state


@pytest.mark.parametrize("kind", ["window", "short window"])
@pytest.mark.parametrize("name", DEVICES)
def test_a_window_survives_rejected_drafts_and_a_move_to_another_slot(name, kind):
    (expected, _), _ = in_one_batch(name, kind, False)
    op, own = layer_of(kind, False).start(name), SLOTS - 1
    snapshot = np.empty(op.program.state_bytes, np.uint8)
    for end in (256, 257, 271, 320, 383, 400):  # the last rows are drafts, at every phase of a page
        kept = end - abi.MAX_DRAFTS
        op.run((own, 0, end))
        op.backend.read_state(own, snapshot)
        op.backend.write_state(0, snapshot)
        assert state(op, 0, kept) == state(op, own, kept)
        for rows in (1, 64, 95):
            op.backend.write_state(own, snapshot)
            assert op.run((own, kept, kept + rows))[0].tobytes() == expected[kept : kept + rows].tobytes()


def test_a_window_layer_keeps_no_pages():
    program = layer_of("window", False).trace()[0].finish()
    assert program.page_bytes == 0 and program.state_bytes == 256 * 2 * 2 * 64 * 2


@pytest.mark.parametrize("truncate", [True, False])
def test_yarn_is_that_of_transformers(truncate):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "truncate": truncate}
    scaling["original_max_position_embeddings"] = 4096
    config = LlamaConfig(head_dim=64, max_position_embeddings=131072, rope_parameters=scaling)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    yarn = Yarn(32, 4096, truncate=truncate)
    np.testing.assert_allclose(
        2 * np.pi * Rope(150000, 64, yarn=yarn).turns_per_position(), frequencies, 1e-5
    )
    assert yarn.applied_magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("name", BACKENDS)
def test_angles_stay_exact_a_million_positions_in(name):
    divisors, op = np.where(np.arange(40) < 10, 2, 1e30), SingleOp()
    angles = rotation(op.ops, Rope(1e6, 80, divisors=floats(divisors)), shift=1_000_000)["angles"]
    (found,) = op.start(name, angles).run((0, 0, 64))
    expected = ANGLES.reference(1_000_000 + np.arange(64), 1e6 ** (-np.arange(40) / 40) / divisors)
    np.testing.assert_allclose(found, expected.reshape(64, -1), atol=1e-7)
