"""Latent attention and the matmul with a matrix for each head, alone and on every back end."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from backends import BACKENDS, activation_blocks, constant
from single_ops import EPSILON, SingleOp, floats
from topologies import DEVICES

from strata.kernels import abi, native
from strata.kernels.graph.trace import Matrix
from strata.kernels.ops import activations, dense, indexer, reference
from strata.kernels.ops.latent_attention import LATENT_ATTENTION, latent_attention
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope
from strata.kernels.quant.formats import FORMATS
from strata.kernels.runtime.resident_places import ResidentPlaces
from strata.tools.bench.random_weights import random_weights

LENGTH = 540  # into a third split
CASES = {  # heads, rank, rotated dimensions, int8, the budget of blocks
    "real widths": (5, 512, 64, False, 0),
    "many heads, int8": (37, 64, 32, True, 0),
    "sparse, no RoPE": (34, 96, 0, False, 70),
    "sparse, int8": (3, 96, 0, True, 20),
}
INDEX_HEADS, INDEX_DIM = 20, 64


class Layer:
    def __init__(self, case):
        heads, rank, dims, self.int8, self.budget = CASES[case]
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        self.inputs = [normal((2, LENGTH, count, width)) for count in (heads, 1) for width in (rank, dims)]
        self.gain, self.scale = 1 + 0.2 * normal(rank), 1.5 / np.sqrt(rank)
        self.rope = Rope(1e4, dims, adjacent_pairs=True)
        shapes = [(INDEX_HEADS, INDEX_DIM), (INDEX_HEADS, 1), (INDEX_DIM,), (INDEX_DIM,)]
        self.index_inputs = [3 * normal((2, LENGTH, *shape)) for shape in shapes]
        self.index_constants = normal(INDEX_DIM), normal(INDEX_DIM), normal((abi.BLOCK, INDEX_DIM))

    def trace(self, resident_pages):
        op, chosen = (
            SingleOp(rows=LENGTH, context=1024, slots=2, int8_kv=self.int8, resident_pages=resident_pages),
            None,
        )
        if self.budget:
            inputs = *map(op.input, self.index_inputs), *map(floats, self.index_constants)
            chosen = indexer.choose_weighted_blocks(op.ops, *inputs, self.budget)
        queries, rotated_queries, latents, rotated_keys = (
            op.input(x) if x.size else None for x in self.inputs
        )
        resident = ResidentCache(op.ops, 1, dense=not chosen)
        rotated = self.rope, rotated_queries, rotated_keys
        return op, latent_attention(
            op.ops,
            queries,
            latents,
            floats(self.gain),
            self.scale,
            *rotated,
            chosen=chosen,
            resident=resident,
        )

    def start(self, name, resident_pages=None):
        op, out = self.trace(resident_pages)
        return op.start("auto" if name == "cpu" else name, out.values, out.blocks)

    def mask(self, slot):
        if not self.budget:
            return reference.causal_mask(LENGTH)
        (queries, weights, keys, gates), (gain, bias, by_place) = (
            (x[slot] for x in self.index_inputs),
            self.index_constants,
        )
        keys = indexer.LAYER_NORM.reference(keys, gain, bias, indexer.LAYER_NORM_EPSILON)
        return indexer.INDEX.reference(
            queries, reference.compress(keys, gates, by_place), self.budget, weights
        )

    def expected(self, slot):
        queries, rotated_queries, latents, rotated_keys = (x[slot] for x in self.inputs)
        angles = reference.rope_angles(np.arange(LENGTH), 2 * np.pi * self.rope.turns_per_position())
        turned = [reference.rotate(each, angles, True) for each in (rotated_queries, rotated_keys)]
        inputs = queries, turned[0], reference.norm(latents, self.gain, EPSILON), turned[1]
        return LATENT_ATTENTION.reference(*inputs, self.scale, self.mask(slot)).reshape(LENGTH, -1)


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
    # Keys in fp16 now and then swap two blocks whose scores are nearly tied.
    assert np.quantile(errors, 0.97 if "sparse" in case else 1) < (3e-2 if "int8" in case else 3e-3)
    codes = blocks.view(abi.dtype(abi.ActivationBlock))["codes"]
    np.testing.assert_array_equal(codes, activation_blocks(found)["codes"])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_no_batch_changes_a_bit(name, case):
    (expected, _), state = in_one_batch("cuda" if name == "cuda" else "cpu", case)
    op, other = (
        layer_of(case).start(name, resident_pages=None if "real" in case else 3),
        0,
    )  # on a GPU, KV then lies in RAM
    for page in op.pages(1):  # NaN, from a sequence that went wrong
        op.backend.write_page(page, np.full(op.program.page_bytes, 0xFF, np.uint8))
    for turn, (start, end) in enumerate(pairwise([0, 1, 4, 33, 255, 256, 259, 280, 510, 516, LENGTH])):
        before = turn % 2 * (turn % 3 + 1)
        found, _ = op.run(*[(0, other, other + before)] * bool(before), (1, start, end))
        assert found[before:].tobytes() == expected[start:end].tobytes(), f"from {start}"
        other += before
    assert op.backend.digests(1, op.pages(1), LENGTH) == state


def test_places_on_the_gpu_go_to_the_first_pages_of_the_latest_sequences():
    places = ResidentPlaces.of(layer_of("many heads, int8").trace(resident_pages=3)[0].finish())
    assert places.keep([9, 8]) == [0, 1] and places.keep([5]) == [2]
    assert places.keep([9, 8]) == []
    assert places.keep([4, 8]) == [2]  # from page 5
    assert places.keep([1, 2, 8, 3]) == [0, 2]
    assert {page: place - 1 for page, place in enumerate(places.table) if place} == {1: 0, 8: 1, 2: 2}


@pytest.mark.gpu
def test_no_old_copy_is_read_after_a_page_has_lost_or_gained_its_place():
    (expected, _), _ = in_one_batch("cuda", "many heads, int8")
    op = layer_of("many heads, int8").start("cuda", resident_pages=1)
    for position, favoured in enumerate([0, 1, 0, 1]):  # all in one block
        op.backend.write_page_table(favoured, op.pages(favoured))
        assert op.run((1, position, position + 1))[0].tobytes() == expected[position].tobytes()


@pytest.mark.parametrize(
    ("type_name", "head_rows"), [("Q8_0", 512), ("Q8_0", 48), ("BF16", 128), ("F32", 128)]
)
@pytest.mark.parametrize("name", DEVICES)
def test_each_head_has_its_own_matrix(name, type_name, head_rows):
    heads, columns, rows, generator = 6, 192, 400, np.random.default_rng(0)
    kind, x = FORMATS[type_name], generator.standard_normal((rows, heads, columns), np.float32)
    data = random_weights(type_name, (heads * head_rows, columns), 0.05, generator)
    tiles = np.empty(kind.tiled_bytes(heads * head_rows, columns), np.uint8)
    native.host().tile_matrix(
        kind.id, native.address(data), heads * head_rows, columns, native.address(tiles)
    )
    op, matrix = SingleOp(rows=rows, context=512), Matrix(constant(tiles), kind, heads * head_rows, columns)
    out = dense.head_matmul(op.ops, activations.quantize(op.ops, op.input([x])), matrix)
    (whole,) = op.start("auto" if name == "cpu" else name, out.values).run((0, 0, rows))

    by_head = enumerate(data.reshape(heads, head_rows, -1))
    expected = np.hstack([dense.MATMUL.reference(kind, weights, x[-2:, head]) for head, weights in by_head])
    np.testing.assert_allclose(whole[-2:], expected, atol=2e-2 if type_name == "BF16" else 1e-6)
    for count in (1, 2, 4, 13):
        assert op.run((0, 0, count))[0].tobytes() == whole[:count].tobytes()
