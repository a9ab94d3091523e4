"""Counts what the steps did: time, lookups, drafts, and the routing for replays."""

import dataclasses
from collections import deque

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import PRIMARY
from strata.kernels.offload import exchange
from strata.workers import messages
from strata.workers.planner.placement import start_planner
from strata.workers.primary.pipeline_runner import Runner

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
            self.phase, milliseconds=milliseconds, fetched_ahead=fetched, used_ahead=used
        )


class Stats:
    def __init__(self, device: Runner, pcie_share: float | None) -> None:
        self.drafts = messages.Drafts()
        self._device = device
        self._pcie_share = pcie_share
        program = device.backend.program
        trunk = program.experts.shapes[: len(program.expert_layers())]  # an MTP layer is not counted
        self._layout = dataclasses.replace(program.experts, shapes=trunk)
        self._prompt, self._decode = _Totals(), _Totals()
        self._counters = self._latest = device.counters()
        self._trace: deque[tuple[NDArray[np.int16], int, int]] = deque()  # ids, rows, advance
        self._traced = 0

    def open_round(self, rows: int, advance: int) -> exchange.LookupCounts:
        """Readies `tally` while the step runs."""
        tally = self._device.open_tally(rows)
        self._trace.append((tally.ids, rows, advance))
        self._traced += len(tally.ids)
        while self._traced > _TRACE_LOOKUPS and len(self._trace) > 1:
            self._traced -= len(self._trace.popleft()[0])
        return tally

    def tally(self) -> None:
        """Takes what the next pass would overwrite, and no more: the device is idle meanwhile."""
        self._device.tally()
        self._latest = self._device.counters()

    def add_round(self, decodes: bool, rows: int, tokens: int, lookups: messages.Lookups) -> None:
        totals = self._decode if decodes else self._prompt
        totals.counters += np.frombuffer(self._latest, np.int64) - np.frombuffer(self._counters, np.int64)
        self._counters = self._latest
        phase = totals.phase
        phase.rounds += 1
        phase.rows += rows
        phase.tokens += tokens
        phase.lookups += lookups
        if decodes:
            self.drafts.windows[rows] = self.drafts.windows.get(rows, 0) + 1

    def add_seconds(self, decodes: bool, seconds: float) -> None:
        (self._decode if decodes else self._prompt).phase.seconds += seconds

    def statistics(
        self, asked: messages.AskStatistics, running: int, waiting: int, used_pages: int
    ) -> messages.Statistics:
        helpers = [each for stage in self._device.exchanges for each in _helper_totals(stage)]
        return messages.Statistics(
            request=asked.request,
            device=self._device.name,
            layers=self._layout.layers,
            experts=self._layout.experts,
            top_k=self._layout.top_k,
            expert_bytes=self._device.backend.program.experts.total_bytes,
            cache_bytes=self._device.cache_bytes + sum(each.cache_bytes for each in helpers),
            device_bytes=self._device.held_bytes,
            prompt=self._prompt.summary(),
            decode=self._decode.summary(),
            drafts=self.drafts,
            running=running,
            waiting=waiting,
            used_pages=used_pages,
            helpers=helpers,
            by_expert=self._device.by_expert.tolist() if asked.detailed else None,
            other_sizes=[self._replay(size) for size in _OTHER_SIZES if self._trace]
            if asked.detailed
            else None,
        )

    def _replay(self, fraction: float) -> messages.CacheSize:
        cache_bytes = int(fraction * self._layout.total_bytes)
        ids, rows, advances = zip(*self._trace, strict=True)
        planner = start_planner(self._layout, cache_bytes, self._pcie_share)
        lookups = planner.replay(np.concatenate(ids), list(rows), list(advances)).lookups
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
