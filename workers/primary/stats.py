"""Observes the steps: their time, expert lookups and drafts, and their routing for replays."""

import dataclasses
from collections import deque

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import PRIMARY
from strata.kernels.offload import exchange
from strata.kernels.offload.simulation import replay
from strata.workers import expert_stats, messages
from strata.workers.planner.placement import simulated_planner
from strata.workers.primary.scheduler import Load
from strata.workers.primary.sequence import ScheduledBatch
from strata.workers.runner import Runner

_TRACE_LOOKUPS = 4_000_000  # the latest so many are replayed for other cache sizes
_OTHER_SIZES = (0.0625, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0)
_TIMERS = {
    "plan": [exchange.PLAN_NS],
    "quantize": [exchange.QUANTIZE_NS],
    "jobs": [exchange.JOBS_NS],
    "run": [exchange.THIN_NS, exchange.THICK_NS],
    "fetch": [exchange.FETCH_NS],
    "gpu_wait": [exchange.WAIT_NS],
}


class _Totals:
    def __init__(self) -> None:
        self.phase = messages.Phase()
        self.counters = np.zeros(exchange.COUNTER_WORDS, np.int64)

    def summary(self) -> messages.Phase:
        milliseconds = {name: int(self.counters[words].sum()) / 1e6 for name, words in _TIMERS.items()}
        fetched, used = self.counters[[exchange.PREDICTIONS_FETCHED, exchange.PREDICTIONS_USED]].tolist()
        return msgspec.structs.replace(
            self.phase,
            milliseconds=milliseconds,
            fetched_bytes=int(self.counters[exchange.FETCH_BYTES]),
            fetched_ahead=fetched,
            used_ahead=used,
            disk=expert_stats.disk_use(self.counters),
        )


class Stats:
    def __init__(self, runner: Runner, pcie_share: float | None) -> None:
        self._runner = runner
        self._pcie_share = pcie_share
        program = runner.program
        trunk = program.experts.shapes[: len(program.expert_layers())]  # an MTP layer is not counted
        self._layout = dataclasses.replace(program.experts, shapes=trunk)
        self._prompt, self._decode, self._drafts = _Totals(), _Totals(), messages.Drafts()
        self._counters = np.frombuffer(runner.counters(), np.int64)
        self._observed: deque[tuple[ScheduledBatch, exchange.LookupCounts, float, bytes]] = deque()
        self._trace: deque[tuple[NDArray[np.int16], int, int]] = deque()  # expert ids, rows, advance
        self._traced = 0

    def observe(self, batch: ScheduledBatch, counts: exchange.LookupCounts, seconds: float) -> None:
        """Notes a committed step. The device is idle meanwhile, so the sums are left to `update`."""
        self._observed.append((batch, counts, seconds, self._runner.counters()))

    def update(self) -> None:
        """Adds up the observed steps. Over stages, a prefill step's lookups arrive a few steps late."""
        while self._observed and self._observed[0][1].is_counted:
            batch, counts, seconds, counter_bytes = self._observed.popleft()
            totals = self._decode if batch.decodes else self._prompt
            counters = np.frombuffer(counter_bytes, np.int64)
            totals.counters += counters - self._counters
            self._counters = counters
            totals.phase.rounds += 1
            totals.phase.rows += batch.rows
            totals.phase.seconds += seconds
            if batch.decodes:
                self._drafts.windows[batch.rows] = self._drafts.windows.get(batch.rows, 0) + 1
            self._count_by_request(batch, counts, totals.phase)
            self._add_to_trace(batch, counts)

    def report(self, asked: messages.AskStatistics, load: Load) -> messages.Statistics:
        helpers = [each for stage in self._runner.exchanges for each in _helper_totals(stage)]
        memory = self._runner.memory_use()
        stages, keys = self._runner.exchanges, self._layout.layers * self._layout.experts
        ram = expert_stats.expert_ram(stages)  # first: if nothing is loading, the locations are final
        location_names, locations = expert_stats.locations(stages)
        statistics = messages.Statistics(
            request=asked.request,
            device=self._runner.name,
            layers=self._layout.layers,
            experts=self._layout.experts,
            top_k=self._layout.top_k,
            expert_bytes=self._runner.program.experts.total_bytes,
            cache_bytes=self._runner.cache_bytes + sum(each.cache_bytes for each in helpers),
            device_bytes=sum(memory.values()),
            device_memory=memory,
            prompt=self._prompt.summary(),
            decode=self._decode.summary(),
            drafts=self._drafts,
            helpers=helpers,
            ram=ram,
            location_names=location_names,
            locations=locations[:keys].tobytes(),
            **load._asdict(),
        )
        if asked.detailed:
            statistics.by_expert = self._runner.by_expert.tolist()
            from_disk = np.concatenate([stage.disk_lookups for stage in stages])[:keys]
            statistics.disk_by_expert = from_disk.reshape(self._layout.layers, -1).tolist()
            statistics.other_sizes = [self._replay(size) for size in _OTHER_SIZES if self._trace]
        return statistics

    def _count_by_request(
        self, batch: ScheduledBatch, counts: exchange.LookupCounts, phase: messages.Phase
    ) -> None:
        by_sequence = counts.by_row
        if batch.rows > len(batch.sequences):
            starts = np.cumsum([0, *(each.rows + len(each.drafts) for each in batch.sequences[:-1])])
            by_sequence = np.add.reduceat(by_sequence, starts)
        for scheduled, by_tier in zip(batch.sequences, by_sequence.tolist(), strict=True):
            stats, lookups = scheduled.sequence.stats, messages.Lookups(*by_tier)
            stats.lookups += lookups
            stats.lookups_by_token += [stats.lookups] * scheduled.sampled
            phase.lookups += lookups
            phase.tokens += scheduled.committed
            if drafted := len(scheduled.drafts):
                accepted = max(scheduled.committed - scheduled.rows, 0)
                stats.drafted += drafted
                stats.accepted += accepted
                self._drafts.offered += drafted
                self._drafts.accepted += accepted

    def _add_to_trace(self, batch: ScheduledBatch, counts: exchange.LookupCounts) -> None:
        self._trace.append((counts.ids, batch.rows, batch.advance))
        self._traced += len(counts.ids)
        while self._traced > _TRACE_LOOKUPS and len(self._trace) > 1:
            self._traced -= len(self._trace.popleft()[0])

    def _replay(self, fraction: float) -> messages.CacheSize:
        """The hit rate that the recent routing would have had with a cache of another size."""
        cache_bytes = int(fraction * self._layout.total_bytes)
        ids, rows, advances = zip(*self._trace, strict=True)
        planner = simulated_planner(self._layout, cache_bytes, self._pcie_share)
        lookups = replay(planner, np.concatenate(ids), list(rows), list(advances)).lookups
        return messages.CacheSize(
            fraction=fraction, bytes=cache_bytes, hit_rate=lookups[PRIMARY] / sum(lookups)
        )


def _helper_totals(stage: exchange.Exchange) -> list[messages.HelperTotals]:
    totals = []
    for index, name in enumerate(stage.layout.helpers):
        helper_queue = stage.helper_queue(index).tolist()
        totals.append(
            messages.HelperTotals(
                worker=name,
                direct=bool(helper_queue[exchange.DIRECT]),
                cache_bytes=helper_queue[exchange.CACHE_BYTES],
                lookups=helper_queue[exchange.LOOKUPS],
                filled_bytes=helper_queue[exchange.FILL_BYTES],
                seconds=helper_queue[exchange.BUSY_NS] / 1e9,
            )
        )
    return totals
