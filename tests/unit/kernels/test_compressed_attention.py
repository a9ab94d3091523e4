"""Attention over a window and compressed rows, alone and on every back end."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks
from single_ops import EPSILON, SingleOp, floats
from topologies import DEVICES

from strata.kernels import abi
from strata.kernels.ops import reference
from strata.kernels.ops.compressed_attention import (
    PREPARE_CELLS,
    Compressor,
    Indexer,
    compressed_attention,
)
from strata.kernels.ops.recent import COMPRESS
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope

LENGTH, DIM, INDEX_HEADS, INDEX_DIM, ROPE = 530, 96, 20, 64, Rope(1e4, 32, adjacent_pairs=True)
CASES = {  # heads, window, ratio, budget
    "window alone": (3, 24, 0, 0),
    "groups of 128, int8": (34, 128, 128, 0),
    "chosen groups of 4": (4, 200, 4, 70),
    "chosen groups of 4, int8": (2, 24, 4, 20),
}


class Layer:
    def __init__(self, case):
        heads, self.window, self.ratio, self.budget = CASES[case]
        self.int8 = "int8" in case
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        self.queries, self.cells = normal((2, LENGTH, heads, DIM)), normal((2, LENGTH, 1, DIM))
        self.gain, self.sinks = 1.5 + 0.2 * normal(DIM), 3 + 2 * normal(heads)
        self.index_inputs = normal((2, LENGTH, INDEX_HEADS, INDEX_DIM)), normal((2, LENGTH, INDEX_HEADS, 1))
        self.compressors = [  # values, gates, the bias of each place, the gain
            (*3 * normal((2, 2, LENGTH, width)), normal((self.ratio, width)), 1.5 + 0.2 * normal(dim))
            for dim in (DIM, INDEX_DIM)
            for width in [dim * (2 if self.budget else 1)]
        ]

    def start(self, name, resident_pages=None):
        op = SingleOp(rows=LENGTH, context=1024, slots=2, int8_kv=self.int8, resident_pages=resident_pages)
        own, keys = (
            Compressor(op.input(values), op.input(gates), floats(bias), floats(gain), self.ratio)
            for values, gates, bias, gain in self.compressors
        )
        indexer = (
            Indexer(*map(op.input, self.index_inputs), keys, self.budget, ResidentCache(op.ops, 1))
            if self.budget
            else None
        )
        inputs = op.input(self.queries), op.input(self.cells), floats(self.gain), floats(self.sinks)
        out = compressed_attention(op.ops, *inputs, ROPE, self.window, own if self.ratio else None, indexer)
        return op.start("auto" if name == "cpu" else name, out.values, out.blocks)

    def expected(self, slot):
        angles = reference.rope_angles(np.arange(LENGTH), 2 * np.pi * ROPE.turns_per_position())

        def prepared(rows, gain, every=1):
            return PREPARE_CELLS.reference(reference.norm(rows, gain, EPSILON), angles[::every][: len(rows)])

        def compressed(values, gates, bias, gain):
            pooled = COMPRESS.reference(values[slot], gates[slot], bias, overlaps=self.budget > 0)
            return prepared(pooled[:, None], gain, self.ratio)

        cells, mask = prepared(self.cells[slot], self.gain), reference.causal_mask(LENGTH, self.window)
        if self.ratio:
            seen = reference.causal_mask(LENGTH)
            if self.budget:
                queries, weights = (each[slot] for each in self.index_inputs)
                keys = compressed(*self.compressors[1])[:, 0]
                seen = reference.index(reference.rotate_last(queries, angles), keys, self.budget, weights)
            cells = np.vstack([cells, compressed(*self.compressors[0])])
            mask = np.hstack([mask, seen[:, self.ratio - 1 :: self.ratio]])
        mixed = reference.attention(
            prepared(self.queries[slot], 1), cells, cells, DIM**-0.5, mask, self.sinks
        )
        return reference.unrotate_last(mixed, angles).reshape(LENGTH, -1)


layer_of = functools.cache(Layer)


@functools.cache
def in_one_batch(name, case):
    op = layer_of(case).start(name)
    return op.run((1, 0, LENGTH)), op.backend.digests(1, op.pages(1), LENGTH)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", DEVICES)
def test_it_agrees_with_its_reference(name, case):
    (found, blocks), _ = in_one_batch(name, case)
    expected = layer_of(case).expected(1)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Keys in fp16 now and then swap two groups whose scores are nearly tied.
    assert np.quantile(errors, 0.97 if "chosen" in case else 1) < (3e-2 if "int8" in case else 4e-3)
    codes = blocks.view(abi.dtype(abi.ActivationBlock))["codes"]
    np.testing.assert_array_equal(codes, activation_blocks(found)["codes"])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_neither_batches_nor_rejected_drafts_change_a_bit(name, case):
    (expected, _), state = in_one_batch("cuda" if name == "cuda" else "cpu", case)
    op, other = layer_of(case).start(name, resident_pages=1), 0  # on a GPU, sparse KV now lies in RAM
    op.backend.write_state(
        1, np.full(op.program.state_bytes, 0xFF, np.uint8)
    )  # NaN, from an earlier sequence
    for page in op.pages(1):
        op.backend.write_page(page, np.full(op.program.page_bytes, 0xFF, np.uint8))
    for turn, (start, end) in enumerate(pairwise([0, 1, 4, 33, 127, 128, 131, 255, 498, 501, 514, LENGTH])):
        before, drafts = turn % 2 * (turn % 3 + 1), min(turn // 2 % 2 * abi.MAX_DRAFTS, LENGTH - end)
        found, _ = op.run(*[(0, other, other + before)] * bool(before), (1, start, end + drafts))
        assert found[before:].tobytes() == expected[start : end + drafts].tobytes(), f"from {start}"
        other += before
    assert op.backend.digests(1, op.pages(1), LENGTH) == state
