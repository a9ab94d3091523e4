"""The native plan against a plain quadratic oracle, field by field."""

import math
import random

import numpy as np
import pytest

from strata.kernels.abi import CPU, FIRST_HELPER_DEVICE, OTHER_GPU, PCIE, PRIMARY, Policy
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.graph.waves import Waves
from strata.kernels.offload.expert_store import ExpertStore
from strata.kernels.offload.planner import Planner
from strata.kernels.offload.simulation import plan_layer, start_step
from strata.kernels.quant.formats import Q4_K, Q6_K

SMALL, LARGE = ExpertShape(Q4_K, Q4_K, 256, 256), ExpertShape(Q4_K, Q6_K, 256, 256)
STAGING = 1 << 40


class Oracle:
    """Plans by scanning lists. It takes the frequencies from the planner, and tracks all else itself."""

    def __init__(self, planner, layout):
        self.planner, self.layout, self.policy = planner, layout, planner.policy
        self.slots = {offset: key for key, offset in enumerate(planner.offsets.tolist()) if offset >= 0}
        self.slot_bytes = {offset: self.blob(key) for offset, key in self.slots.items()}
        self.now = self.owed = 0.0

    def blob(self, key):
        return self.layout.shapes[key // self.layout.experts].blob_bytes

    def on_helper(self, key):
        return self.planner.store.exchange.holders[key] >= FIRST_HELPER_DEVICE

    def plan(self, layer, ids, predictions, trunk_ns, usable):
        base, policy, frequency = layer * self.layout.experts, self.policy, self.planner.frequencies
        self.now += 1 / policy.half_life
        open_slots = [at for at in self.slots if usable.start <= at <= usable.stop - self.slot_bytes[at]]
        self.slots = {offset: key if offset in open_slots else None for offset, key in self.slots.items()}
        held = list(self.slots.values())
        flat = ids.ravel().tolist()
        distinct = [expert for index, expert in enumerate(flat) if expert not in flat[:index]]
        entries = [index for expert in distinct for index, other in enumerate(flat) if other == expert]
        routed = {base + expert: flat.count(expert) for expert in distinct}
        predicted = {base + self.layout.experts + expert: rows for expert, rows, _ in predictions}
        ranks = {base + self.layout.experts + expert: rank for expert, _, rank in predictions}
        tiers = {key: PRIMARY if key in held else OTHER_GPU if self.on_helper(key) else CPU for key in routed}
        fetches = []

        def ranked(rows):
            def level(key):
                if rows[key] > 1:
                    return 16 + min(rows[key] - 2, 22)
                by_frequency = int(min(max(3 * (frequency[key] - self.now) + 8, 2), 15))
                return 15 - ranks[key] if key in ranks else by_frequency

            return sorted(
                (key for key in rows if key not in held and not self.on_helper(key)),
                key=level,
                reverse=True,
            )

        def chance(key):
            return 1 if key in routed else 0.9 - 0.5 * ranks[key] / self.layout.top_k * (predicted[key] == 1)

        def link_ns(key):
            return self.blob(key) * policy.link_ns_per_byte

        def cpu_ns(keys, rows):
            return sum(
                chance(k)
                * self.blob(k)
                * (policy.cpu_ns_per_byte + policy.cpu_row_ns_per_byte * (rows[k] - 1))
                for k in keys
            )

        def balanced(keys, rows, link_end, cpu_start=0, post=0):
            for count, key in enumerate(keys):
                link_end += link_ns(key)
                results_ns = chance(key) * rows[key] * 4 * SMALL.hidden * policy.link_ns_per_byte
                if link_end > post and link_end >= cpu_start + cpu_ns(keys[count:], rows) + results_ns:
                    return count
            return len(keys)

        def victim_slot(key):
            free = [
                (-math.inf if other is None else frequency[other], offset)
                for offset, other in self.slots.items()
                if offset in open_slots and self.slot_bytes[offset] == self.blob(key)
                if other not in routed and other not in predicted and offset not in [f[1] for f in fetches]
            ]
            return min(free)[1] if free else None

        def fetch(key, target):
            slots = self.planner.store.exchange.arena_slots
            (source,) = slots["offset"][slots["key"] == key]
            victim = self.slots.get(target)
            fetches.append(
                (source, target, self.blob(key), key, -1 if victim is None else victim, target < STAGING)
            )

        misses, ahead, trunk_ns = ranked(routed), ranked(predicted), trunk_ns if layer else 0
        if policy.pcie_share < 0:
            backlog = sum(chance(key) * link_ns(key) for key in ahead) - trunk_ns
            wanted = balanced(
                misses, routed, policy.plan_latency_ns + min(max(backlog, 0), link_ns(base) / 2)
            )
        else:
            self.owed += policy.pcie_share * len(misses)
            wanted = min(int(self.owed), len(misses))
            self.owed -= wanted
        for key in misses[:wanted]:
            staged = sum(not stays for *_, stays in fetches)
            if (target := victim_slot(key)) is None and staged == self.layout.top_k:
                break
            fetch(key, STAGING + staged * self.layout.largest_blob if target is None else target)
            tiers[key] = PCIE
        now = len(fetches)

        link_end, cpu_end = now * link_ns(base), cpu_ns(misses[now:], routed)
        post = max(link_end, cpu_end) + trunk_ns
        if ahead and policy.pcie_share < 0:
            warming = 4 * self.blob(ahead[0]) * (policy.cpu_ns_per_byte - policy.cpu_warm_ns_per_byte)
            wanted = balanced(ahead, predicted, link_end, max(cpu_end, post - warming), post)
            for count, key in enumerate(ahead):
                if (count >= wanted and link_end >= post) or (target := victim_slot(key)) is None:
                    break
                fetch(key, target)
                link_end += link_ns(key)
        has_time = len(fetches) == now or link_end + link_ns(base) <= post
        if misses and not now and has_time and (target := victim_slot(misses[0])) is not None:
            victim_uses = 0 if self.slots[target] is None else 2 ** (frequency[self.slots[target]] - self.now)
            if 2 ** (frequency[misses[0]] - self.now) > victim_uses + policy.fill_margin:
                fetch(misses[0], target)

        self.slots |= {target: key for _, target, _, key, _, stays in fetches if stays}
        groups = [
            (key - base, tiers[key], entries.index(flat.index(key - base)), routed[key]) for key in routed
        ]
        counts = (now, len(fetches) - now, list(tiers.values()).count(CPU), layer)
        return groups, entries, fetches, counts


def start(experts=16, top_k=4, resident=(), elsewhere=(), share=-1.0, shapes=(SMALL, LARGE, SMALL), seed=0):
    layout = ExpertLayout(experts, top_k, list(shapes))
    offsets = np.full((2, len(shapes) * experts), -1, np.int64)
    for table, keys in zip(offsets, (resident, elsewhere), strict=True):
        end = 0
        for key in keys:
            table[key], end = end, end + shapes[key // experts].blob_bytes
    frequency = np.random.default_rng(seed).uniform(-6, 4, offsets.shape[1])
    policy = Policy(share, 1 / 23, 1 / 41, 1 / 97, 1 / 173, 32, 1.0, 1.0, plan_latency_ns=700)
    store = ExpertStore.simulated(layout, helpers=1)
    planner = Planner(store, policy, frequency, offsets[0], STAGING, offsets[1:] if elsewhere else ())
    return planner, Oracle(planner, layout)


def check(planner, oracle, layer, ids, predictions=(), trunk_ns=0, usable=range(STAGING)):
    """Returns the tiers by expert, and the fetches."""
    ids = np.array(ids, np.int16)
    expected = oracle.plan(layer, ids, predictions, trunk_ns, usable)
    start_step(planner, len(ids), cache=usable)
    plan, entries, _ = plan_layer(planner, layer, ids, predictions, trunk_ns=trunk_ns)
    groups = [(g.expert, g.tier, g.first, g.count) for g in plan.group[: plan.groups]]
    fetches = [
        (f.source.offset, f.target, f.bytes, f.key, f.victim, f.stays)
        for f in plan.fetch[: plan.fetches + plan.prefetches]
    ]
    assert (
        groups,
        entries,
        fetches,
        (plan.fetches, plan.prefetches, plan.cpu_groups, plan.layer),
    ) == expected
    held = {key: offset for key, offset in enumerate(planner.offsets.tolist()) if offset >= 0}
    assert held == {key: offset for offset, key in oracle.slots.items() if key is not None}
    return {expert: tier for expert, tier, *_ in groups}, fetches


@pytest.mark.parametrize(
    ("share", "fetched"), [(0.0, 0), (0.24, 0), (0.25, 1), (0.74, 2), (0.75, 3), (1.0, 4)]
)
def test_the_edge_of_the_fetched_misses(share, fetched):
    tiers, _ = check(*start(resident=range(8, 16), share=share), 0, [[0, 1, 2, 3]])
    assert list(tiers.values()).count(PCIE) == fetched


def test_lone_misses_get_their_share_too():
    planner, oracle = start(share=0.5)
    assert [check(planner, oracle, 0, [[5] * 4])[0][5] for _ in range(4)] == [CPU, PCIE, CPU, PCIE]


def test_past_the_staging_slots_misses_stay_with_the_cpu():
    tiers, fetches = check(*start(share=1.0), 0, [[0, 1, 2, 3], [4, 5, 6, 0]])
    assert sorted(tiers.values()) == [PCIE] * 4 + [CPU] * 3
    assert tiers[0] == PCIE  # it has the most rows
    assert not any(stays for *_, stays in fetches)


def test_an_expert_on_another_gpu_is_no_miss_and_takes_no_share():
    tiers, _ = check(*start(elsewhere=[0, 1], share=0.5), 0, [[0, 1, 2, 3]])
    assert (tiers[0], tiers[1], sorted([tiers[2], tiers[3]])) == (OTHER_GPU, OTHER_GPU, [PCIE, CPU])


def test_a_routed_or_predicted_expert_is_no_victim():
    shapes = (SMALL, SMALL)
    _, fetches = check(*start(resident=[0, 16, 17], share=1.0, shapes=shapes), 0, [[0, 1, 2, 3]], [(0, 1, 0)])
    assert [victim for *_, victim, _ in fetches] == [17, -1, -1]


def test_a_victim_has_the_size_of_what_replaces_it():
    _, fetches = check(*start(resident=[0, 16, 32, 17], share=1.0), 1, [[2, 3, 4, 5]])
    assert sorted(victim for *_, victim, _ in fetches) == [-1, -1, 16, 17]


def test_predictions_fill_the_time_that_the_link_would_idle():
    batch = (1, [[0, 1, 2, 3]], [(expert, 1, expert % 4) for expert in range(6)])
    copy_ns = SMALL.blob_bytes / 23
    fetched = [len(check(*start(resident=range(20)), *batch, int(n * copy_ns))[1]) for n in (0, 2.5, 9)]
    assert fetched == [2, 3, 6]


@pytest.mark.parametrize(("pending", "cancelled"), [(0, set()), (2.9, {2, 3}), (3.9, {1, 2, 3})])
def test_an_unfinished_prefetch_is_cancelled_if_it_was_wrong_or_the_cpu_is_quicker(pending, cancelled):
    planner, _ = start(resident=range(20), shapes=(SMALL,) * 3)
    planner.policy.link_ns_per_byte = 1
    start_step(planner, 1)
    predictions = [(expert, 1, expert) for expert in range(4)]
    plan, *_ = plan_layer(planner, 1, np.array([[0, 1, 2, 3]], np.int16), predictions, trunk_ns=10**9)
    assert [fetch.key for fetch in plan.fetch[: plan.prefetches]] == [32, 33, 34, 35]
    pending_bytes = int(max(pending - 1, 0) * SMALL.blob_bytes)
    plan, *_ = plan_layer(planner, 2, np.array([[0, 3, 8, 9]], np.int16), pending_bytes=pending_bytes)
    assert {expert for expert in range(16) if plan.cancelled[0] >> expert & 1} == cancelled
    assert [group.tier for group in plan.group[:2]] == [PRIMARY, CPU if 3 in cancelled else PRIMARY]
    assert {expert for expert in range(3) if planner.offsets[32 + expert] < 0} == cancelled - {3}


def test_the_cpu_is_told_of_the_likeliest_predictions_that_the_link_has_no_time_for():
    planner, _ = start(resident=range(20))
    start_step(planner, 1)
    predictions = [(expert, 1, 9 - expert) for expert in range(6, 10)]
    plan, _, hinted = plan_layer(planner, 1, np.array([[0, 1, 2, 3]], np.int16), predictions)
    assert [fetch.key - 32 for fetch in plan.fetch[: plan.prefetches]] + hinted == [9, 8, 7, 6] and hinted


@pytest.mark.parametrize("waves", [Waves(2, 2), Waves(4, 5), Waves(8, 3), Waves(16, 2), Waves(16, 7)])
def test_a_wave_finds_its_experts_in_place_and_no_copy_disturbs_it(waves):
    experts, chance = 40, random.Random(0)
    planner, _ = start(experts, 4, resident=chance.sample(range(3 * experts), 70))
    planner.policy.cpu_ns_per_byte = 1e3
    begin = waves.ring_bytes(planner.layout)
    start_step(planner, 64, 64, range(begin, STAGING), waves)
    memory = {at: key for key, at in enumerate(planner.offsets.tolist()) if at >= 0}
    copied = []
    for layer in range(3):
        ids = np.array([chance.sample(range(layer, experts), 4) for _ in range(64)], np.int16)
        predictions = [(expert, 9, 0) for expert in chance.sample(range(experts), 30 * (layer < 2))]
        routed = {layer * experts + expert for expert in ids.ravel().tolist()}
        needs = {key: (planner.offsets[key], waves.count - 1) for key in routed}
        plan, *_ = plan_layer(planner, layer, ids, predictions)
        needs |= {fetch.key: (fetch.target, fetch.used_in) for fetch in plan.fetch[: plan.fetches]}
        copies = [fetch for fetch in plan.fetch[: plan.fetches + plan.prefetches] if fetch.bytes]
        assert [each.copied_in for each in copies] == sorted(each.copied_in for each in copies)
        # A copy may land at any time from its wave's start, and must have when the ring has gone round.
        for wave in range(-1, waves.count + waves.buffers):
            for each in copies:
                if wave == each.copied_in:
                    memory[each.target] = None
                if wave == each.copied_in + (waves.buffers - 1) * (each.copied_in >= 0):
                    memory[each.target] = each.key
            assert all(memory[at] == key for key, (at, used_in) in needs.items() if used_in == wave)
        copied += [each.key for each in copies]
    assert len(set(copied)) == len(copied) > experts


def test_borrowed_slots_are_emptied_and_are_the_first_to_be_filled_afterwards():
    planner, oracle = start(resident=range(8), share=1.0)
    tiers, fetches = check(planner, oracle, 0, [[0, 1, 2, 3]], usable=range(SMALL.blob_bytes + 1, STAGING))
    assert tiers == {0: PCIE, 1: PCIE, 2: PRIMARY, 3: PRIMARY}
    assert all(target >= 2 * SMALL.blob_bytes for _, target, *_ in fetches)
    _, fetches = check(planner, oracle, 0, [[12, 13, 2, 3]])
    assert [(target, victim) for _, target, _, _, victim, _ in fetches] == [(0, -1), (SMALL.blob_bytes, -1)]


@pytest.mark.parametrize("stray", [-1, 16, 32767])
def test_an_id_out_of_range_is_refused_and_spoils_no_later_plan(stray):
    planner, oracle = start(resident=range(4))
    start_step(planner, 1)
    assert plan_layer(planner, 0, np.array([[1, 2, stray, 1]], np.int16)) is None
    oracle.now += 1 / 32
    check(planner, oracle, 0, [[1, 2, 9, 3]])


def test_no_entry_is_dropped_from_a_huge_batch():
    planner, _ = start(experts=1024, top_k=16, share=0.5)
    ids = np.random.default_rng(0).integers(0, 1024, (8192, 16)).astype(np.int16)
    start_step(planner, len(ids))
    plan, entries, _ = plan_layer(planner, 0, ids)
    assert sorted(entries) == list(range(ids.size))
    assert all(
        set(ids.ravel()[entries[g.first : g.first + g.count]]) == {g.expert}
        for g in plan.group[: plan.groups]
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_batches(seed):
    chance = random.Random(seed)
    experts = chance.choice([12, 40, 128])
    top_k, keys = chance.choice([1, 4, 10]), range(3 * experts)
    resident = chance.sample(keys, int(len(keys) * chance.choice([0, 0.05, 0.3, 0.7])))
    elsewhere = chance.sample(sorted(set(keys) - set(resident)), chance.choice([0, experts // 2]))
    planner, oracle = start(
        experts, top_k, resident, elsewhere, chance.choice([-1, -1, 0, 0.3, 0.55, 1]), seed=seed
    )
    for _ in range(100):
        layer, favourites = chance.randrange(3), range(chance.randint(top_k, experts))
        ids = [chance.sample(favourites, top_k) for _ in range(chance.choice([1, 1, 3, 12]))]
        predicted = chance.sample(range(experts), chance.randrange(10)) if layer < 2 else []
        predictions = [
            (expert, chance.choice([1, 1, 2, 40]), chance.randrange(top_k)) for expert in predicted
        ]
        begin = chance.choice([0, 0, 0, chance.randrange(10 * SMALL.blob_bytes)])
        end = chance.choice([STAGING, STAGING, chance.randrange(1 + len(resident) * LARGE.blob_bytes)])
        check(planner, oracle, layer, ids, predictions, chance.randrange(20_000), range(begin, end))
