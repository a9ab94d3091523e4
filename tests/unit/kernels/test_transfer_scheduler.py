"""The exchange scheduler, against a plain one that tries every slot and recomputes every priority."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from strata.kernels.transfers.checks import check_phase, lower_bound, validate
from strata.kernels.transfers.schedule import PRESSURES, TRANSFER, WAVES, Phase, schedule
from strata.shm.errors import InputError, StrataError
from strata.tools.bench.skewed_phases import skewed_phase

WAVE_BYTES = 24


def phase_of(transfers, dependencies=()):
    """transfers: (source, targets, bytes) and perhaps an address."""
    rows = [
        (sum(1 << target for target in targets), size, address[0] if address else 1000 * index, source)
        for index, (source, targets, size, *address) in enumerate(transfers)
    ]
    return Phase(np.array(rows, TRANSFER), np.array(dependencies, np.int32).reshape(-1, 2))


def small_phase(seed):
    """Few ticks, many ties, multicast, and work between transfers."""
    generator = np.random.default_rng(seed)
    endpoints, count = generator.choice([2, 3, 5, 9, 64]), generator.integers(2, 150)
    phase = skewed_phase(endpoints, count, seed % 3, seed, multicast=0.2 * (seed % 2), dependent=seed % 5 / 5)
    phase.transfers["bytes"] = generator.integers(1, generator.choice([2, 5, 60]), count)
    work = generator.random(count) < 0.1
    phase.transfers["targets"][work] = 0
    phase.transfers["bytes"][work] //= 2
    joins = np.sort([generator.choice(count, 2, replace=False) for _ in range(seed % 7)]).reshape(-1, 2)
    return Phase(phase.transfers, np.concatenate([phase.dependencies, joins.astype(np.int32)]))


def plain_schedule(phase, policy):
    targets, sizes, addresses, sources = (phase.transfers[name].tolist() for name in TRANSFER.names)
    everything = range(len(sizes))
    sides = [
        [(sources[i], "send")] + [(bit, "receive") for bit in range(64) if targets[i] >> bit & 1]
        for i in everything
    ]
    streams = list(zip(sources, targets, strict=True))
    stream_rank = [streams.index(stream) for stream in streams]
    awaited = [[before for before, after in phase.dependencies.tolist() if after == i] for i in everything]
    busy, starts = set(), {}

    def counted(side):
        return side[0] if "combined" in policy else side

    def best(ready):
        if policy == WAVES:
            taken = Counter()
            for i in starts:
                taken[streams[i]] += sizes[i]
            return min(ready, key=lambda i: (taken[streams[i]] // WAVE_BYTES, stream_rank[i], addresses[i]))
        pressure = Counter()
        for i in everything:
            if targets[i] and ("static" in policy or i not in starts):
                for side in sides[i]:
                    pressure[counted(side)] += sizes[i]
        return min(ready, key=lambda i: (-sum(pressure[counted(side)] for side in sides[i]), stream_rank[i]))

    def cells(i, start):
        return ((side, tick) for side in sides[i] if targets[i] for tick in range(start, start + sizes[i]))

    followers = [[after for after in everything if i in awaited[after]] for i in everything]
    openers = [
        i
        for i in everything
        if targets[i] and not awaited[i]
        if any(streams[j] != streams[i] and sizes[j] > sizes[i] for j in followers[i])
    ]
    openers.sort(key=sizes.__getitem__)
    taken_along = []
    while ready := [i for i in everything if i not in starts and all(j in starts for j in awaited[i])]:
        if is_opener := not taken_along and bool(openers):
            chosen = openers.pop(0)
        else:
            chosen = (taken_along or [i for i in ready if not targets[i]] or [best(ready)])[0]
        start = max((starts[j] + sizes[j] for j in awaited[chosen]), default=0)
        while not busy.isdisjoint(cells(chosen, start)):
            start += 1
        starts[chosen] = start
        busy.update(cells(chosen, start))
        released = [i for i in followers[chosen] if all(j in starts for j in awaited[i])]
        taken_along = [i for i in released[:1] if is_opener and targets[i]]
    return [starts[i] for i in everything]


@pytest.mark.parametrize("policy", [*PRESSURES, WAVES])
def test_the_cursor_and_the_lazy_queue_agree_with_exhaustive_search_and_eager_priorities(policy):
    for seed in range(30):
        phase = small_phase(seed)
        check_phase(phase)
        result = schedule(phase, policy, WAVE_BYTES)
        assert result.starts.tolist() == plain_schedule(phase, policy), seed
        validate(phase, result.starts)
        assert lower_bound(phase) <= result.horizon


@pytest.mark.parametrize("dependent", [0, 0.3])
def test_no_transfer_of_a_long_phase_could_start_earlier(dependent):
    """Its streams have more sizes than a search remembers."""
    phase = skewed_phase(5, 4000, 0.2, seed=1, multicast=0.1, dependent=dependent)
    sizes = phase.transfers["bytes"] = np.random.default_rng(0).integers(1, 60, 4000)
    result = schedule(phase)
    releases = np.zeros(4000, np.int64)
    np.maximum.at(releases, phase.dependencies[:, 1], (result.starts + sizes)[phase.dependencies[:, 0]])
    held = [[] for _ in sizes]
    for members in phase.sides().values():
        ticks = np.zeros(result.horizon, bool)
        for i in members:
            ticks[result.starts[i] : result.starts[i] + sizes[i]] = True
            held[i].append(ticks)
    for i in range(0, 4000, 3):
        busy = np.logical_or.reduce([ticks[releases[i] : result.starts[i]] for ticks in held[i]]).tobytes()
        assert bytes(int(sizes[i])) not in busy and not busy.endswith(b"\0")


def test_the_planner_takes_directional_pressure_unless_there_is_multicast():
    for multicast, policy in ((0, "remaining directional"), (0.1, "remaining combined")):
        phase = skewed_phase(8, 300, 0.5, 0, multicast)
        fingerprints = {each: schedule(phase, each).fingerprint for each in PRESSURES}
        assert len(set(fingerprints.values())) == len(PRESSURES)
        assert schedule(phase).fingerprint == fingerprints[policy]


@pytest.mark.parametrize("endpoints", [4, 16, 64])
def test_skewed_phases_end_within_15_percent_of_the_bound(endpoints):
    for seed in range(10):
        phase = skewed_phase(endpoints, 32 * endpoints, 0.25 * (1 + seed % 4), seed)
        assert schedule(phase).horizon <= 1.15 * lower_bound(phase)


def test_the_shortest_dispatch_goes_first_so_that_returns_can_begin():
    phase = phase_of([(0, [1], 30), (1, [0], 80), (0, [2], 9), (2, [0], 24)], [(0, 1), (2, 3)])
    assert schedule(phase).starts.tolist() == [9, 39, 0, 9]


def test_an_endpoint_sends_and_receives_at_once():
    assert schedule(phase_of([(0, [1], 5), (1, [0], 5), (1, [2], 3)])).starts.tolist() == [0, 0, 5]
    assert schedule(phase_of([])).horizon == 0


def test_the_bound_counts_what_must_come_before_and_after():
    there_and_back = [(0, [1], 2), (0, [2], 2), (1, [], 10), (2, [], 10), (1, [0], 6), (2, [0], 6)]
    phase = phase_of(there_and_back, [(0, 2), (1, 3), (2, 4), (3, 5)])
    assert lower_bound(phase) == schedule(phase).horizon == 2 + 10 + 6 + 6


@pytest.mark.parametrize(
    ("transfers", "dependencies", "starts", "complaint"),
    [
        ([(0, [1], 5), (0, [2], 5)], [], [0, 4], "overlap on the send side of endpoint 0"),
        ([(0, [1, 2], 5), (3, [2], 5)], [], [4, 0], "overlap on the receive side of endpoint 2"),
        ([(0, [1], 5), (2, [3], 5)], [(0, 1)], [0, 4], "1 starts before 0 has ended"),
        ([(0, [1], 5, 0), (0, [1, 2], 5, 4)], [], [0, 5], "bring endpoint 1 the same bytes"),
        ([(0, [1], 5), (2, [3], 5)], [], [0], "has no start"),
        ([(0, [1], 5)], [], [-1], "has no start"),
    ],
)
def test_the_validator_finds_each_fault(transfers, dependencies, starts, complaint):
    with pytest.raises(StrataError, match=complaint):
        validate(phase_of(transfers, dependencies), np.array(starts))


@pytest.mark.parametrize(
    ("transfers", "dependencies", "complaint"),
    [
        ([(64, [1], 5)], [], "no such source"),
        ([(1, [1], 5)], [], "its own source"),
        ([(0, [1], 0)], [], "no bytes"),
        ([(0, [1], 2**62), (0, [1], 2**62)], [], "more than"),
        ([(0, [1], 5), (0, [1], 5)], [(1, 0)], "to a later one"),
        ([(0, [1], 5)], [(0, 1)], "to a later one"),
    ],
)
def test_an_impossible_phase_is_refused(transfers, dependencies, complaint):
    with pytest.raises(InputError, match=complaint):
        check_phase(phase_of(transfers, dependencies))


def test_a_warm_scheduler_allocates_nothing_and_remembers_nothing(tmp_path):
    tests = Path(__file__).parent
    program = tmp_path / "warm"
    compiler = ["c++", "-std=c++20", f"-I{tests.parents[2]}", "-D_GLIBCXX_ASSERTIONS", "-o", program]
    subprocess.run([*compiler, tests / "warm_scheduler.cpp"], check=True)
    assert subprocess.check_output([program], text=True) == "0 allocations, 0 changed schedules\n"
