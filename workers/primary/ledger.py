"""Counts what the steps did: time, lookups, drafts, and the routing for replays."""

import dataclasses
from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels import exchange
from strata.kernels.abi import PRIMARY, TIERS
from strata.workers import messages as mail
from strata.workers.placement import start_planner
from strata.workers.primary.device import Device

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
        self.phase = mail.Phase()
        self.counters = np.zeros(exchange.COUNTER_WORDS, np.int64)

    def summary(self) -> mail.Phase:
        milliseconds = {name: int(self.counters[words].sum()) / 1e6 for name, words in _TIMERS.items()}
        fetched, used = self.counters[[exchange.GUESSES_FETCHED, exchange.GUESSES_USED]].tolist()
        return msgspec.structs.replace(
            self.phase, milliseconds=milliseconds, fetched_ahead=fetched, used_ahead=used
        )


class Ledger:
    def __init__(self, device: Device, pcie_share: float | None) -> None:
        self.drafts = mail.Drafts()
        self.by_row = np.empty((0, TIERS), np.int64)  # the lookups of the step that was tallied last
        self._count: Callable[[], None] = lambda: None
        self._device = device
        self._pcie_share = pcie_share
        program = device.backend.program
        trunk = program.experts.shapes[: len(program.expert_layers())]  # an MTP layer is not counted
        self._layout = dataclasses.replace(program.experts, shapes=trunk)
        self._prompt, self._decode = _Totals(), _Totals()
        self._counters = self._latest = device.exchange.counters.copy()
        self._by_expert = np.zeros((self._layout.layers, self._layout.experts, TIERS), np.int64)
        self._trace: deque[tuple[NDArray[np.int16], int, int]] = deque()  # ids, rows, advance
        self._traced = 0

    def open_round(self, rows: int, advance: int) -> None:
        """Readies `tally` while the step runs."""
        self.by_row = np.empty((rows, TIERS), np.int64)
        ids = np.empty(self._layout.layers * rows * self._layout.top_k, np.int16)
        self._count = self._device.exchange.prepare_tally(self.by_row, self._by_expert, ids)
        self._trace.append((ids, rows, advance))
        self._traced += len(ids)
        while self._traced > _TRACE_LOOKUPS and len(self._trace) > 1:
            self._traced -= len(self._trace.popleft()[0])

    def tally(self) -> None:
        """Takes what the next pass would overwrite, and no more: the device is idle meanwhile."""
        self._count()
        self._latest = self._device.exchange.counters.copy()

    def add_round(self, decodes: bool, tokens: int, lookups: mail.Lookups) -> None:
        totals, rows = self._decode if decodes else self._prompt, len(self.by_row)
        totals.counters += self._latest - self._counters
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
        self, asked: mail.AskStatistics, running: int, waiting: int, used_pages: int
    ) -> mail.Statistics:
        return mail.Statistics(
            request=asked.request,
            device=self._device.backend.description,
            layers=self._layout.layers,
            experts=self._layout.experts,
            top_k=self._layout.top_k,
            expert_bytes=self._device.backend.program.experts.total_bytes,
            cache_bytes=self._device.cache_bytes,
            device_bytes=self._device.held_bytes,
            prompt=self._prompt.summary(),
            decode=self._decode.summary(),
            drafts=self.drafts,
            running=running,
            waiting=waiting,
            used_pages=used_pages,
            helpers=_helper_totals(self._device.exchange),
            by_expert=self._by_expert.tolist() if asked.detailed else None,
            other_sizes=[self._replay(size) for size in _OTHER_SIZES if self._trace]
            if asked.detailed
            else None,
        )

    def _replay(self, fraction: float) -> mail.CacheSize:
        cache_bytes = int(fraction * self._layout.total_bytes)
        ids, rows, advances = zip(*self._trace, strict=True)
        planner = start_planner(self._layout, cache_bytes, self._pcie_share)
        lookups = planner.replay(np.concatenate(ids), list(rows), list(advances)).lookups
        return mail.CacheSize(fraction=fraction, bytes=cache_bytes, hit_rate=lookups[PRIMARY] / sum(lookups))


def _helper_totals(stage: exchange.Exchange) -> list[mail.HelperTotals]:
    totals = []
    for index, name in enumerate(stage.layout.helpers):
        desk = stage.desk(index).tolist()
        totals.append(
            mail.HelperTotals(
                worker=name,
                direct=bool(desk[exchange.DIRECT]),
                lookups=desk[exchange.LOOKUPS],
                filled_bytes=desk[exchange.FILL_BYTES],
                seconds=desk[exchange.BUSY_NS] / 1e9,
            )
        )
    return totals
