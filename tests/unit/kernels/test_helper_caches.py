"""The planner keeps the helpers' caches disjoint and hot, and fetches nothing that they hold."""

import ctypes
import random

import numpy as np
import pytest

from strata.kernels.abi import OTHER_GPU, PRIMARY, HelperQueue
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.offload.simulation import plan_layer, replay, start_step
from strata.kernels.quant.formats import Q4_K, Q6_K
from strata.workers.planner.placement import simulated_planner

SMALL, LARGE = ExpertShape(Q4_K, Q4_K, 256, 256), ExpertShape(Q4_K, Q6_K, 256, 256)
LAYOUT = ExpertLayout(32, 4, [SMALL, LARGE, SMALL, SMALL])
ORDERED, FILLED = HelperQueue.ordered.offset // 4, HelperQueue.filled.offset // 4  # in 4-byte words


def start(primary, helpers, share):
    total = LAYOUT.total_bytes
    return simulated_planner(
        LAYOUT, int(primary * total), share, helper_bytes=[int(part * total) for part in helpers]
    )


def report_some_fills(planner, chance):
    size = len(planner.helper_offsets) * ctypes.sizeof(HelperQueue)
    queues = planner.store.exchange.helper_queues[:size].view(np.uint32)
    for helper_queue in queues.reshape(len(planner.helper_offsets), -1):
        helper_queue[FILLED] = chance.randint(helper_queue[FILLED], helper_queue[ORDERED])


@pytest.mark.parametrize("share", [None, 0.0, 0.3, 0.7, 1.0])
@pytest.mark.parametrize("helpers", [[0.3], [0.1, 0.2, 0.15]])
def test_caches_stay_disjoint_and_no_held_expert_is_fetched(helpers, share):
    chance, planner = random.Random(0), start(0.2, helpers, share)
    first = planner.helper_offsets.copy()
    for batch in range(600):
        report_some_fills(planner, chance)
        layer = batch % LAYOUT.layers
        ids = np.array([chance.sample(range(32), 4) for _ in range(chance.choice([1, 1, 5]))], np.int16)
        predictions = [(expert, 1, 0) for expert in chance.sample(range(32), 4 * (layer < 3))]
        held = (planner.helper_offsets >= 0).any(axis=0)
        start_step(planner, len(ids), cache=range(chance.choice([0] * 9 + [3 * SMALL.blob_bytes]), 1 << 40))
        plan, *_ = plan_layer(planner, layer, ids, predictions, trunk_ns=50_000)

        assert not any(held[fetch.key] for fetch in plan.fetch[: plan.fetches + plan.prefetches])
        for group in plan.group[: plan.groups]:
            key = layer * 32 + group.expert
            assert (group.tier == OTHER_GPU) == held[key]
            assert (
                not held[key] or planner.store.exchange.holders[key]
            )  # it is not evicted while it is computed
        assert (np.vstack([planner.offsets, planner.helper_offsets]) >= 0).sum(axis=0).max() == 1
        for offsets, slots in zip(planner.helper_offsets, first, strict=True):
            used = offsets[offsets >= 0].tolist()
            assert len(set(used)) == len(used) and set(used) <= set(slots.tolist())
    assert (planner.helper_offsets != first).any(axis=1).all()


def test_every_helper_starts_with_a_part_of_every_layer():
    held = (start(0.25, [0.125] * 4, None).helper_offsets >= 0).reshape(4, LAYOUT.layers, 32).sum(axis=2)
    assert held.min() >= 3


@pytest.mark.parametrize("share", [None, 0.0, 1.0])
def test_helpers_follow_a_change_of_subject(share):
    chance, planner = random.Random(1), start(0.15, [0.2, 0.2], share)

    def hit_rate(favourites, steps):
        ids = np.array([chance.sample(favourites, 4) for _ in range(steps * LAYOUT.layers)], np.int16)
        lookups = replay(planner, ids.ravel(), [1] * steps, [1] * steps).lookups
        return (lookups[PRIMARY] + lookups[OTHER_GPU]) / sum(lookups)

    for favourites in (range(18, 32), range(14)):  # three times what the primary holds
        assert hit_rate(favourites, 1) < 0.5
        hit_rate(favourites, 300)
        assert hit_rate(favourites, 50) > 0.97


def test_a_prompt_evicts_nothing_that_its_later_layers_would_hit():
    chance, planner, rows = random.Random(2), start(0, [0.25], 0.0), 100
    ids = np.array(
        [[chance.sample(range(32), 4) for _ in range(rows)] for _ in range(LAYOUT.layers)], np.int16
    )
    held = planner.helper_offsets[0].reshape(LAYOUT.layers, 32) >= 0
    hits = sum(held[layer][ids[layer]].sum() for layer in range(LAYOUT.layers))
    assert replay(planner, ids.ravel(), [rows], [rows]).lookups[OTHER_GPU] == hits
