"""The segment through which a stage passes its rows on to the next, and answers the primary."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.abi import TIERS
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.program import Program
from strata.kernels.offload.exchange import SPIN_NS, LookupCounts
from strata.kernels.runtime.backend import Backend
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes

Record = Callable[[str, int, int], None]  # an activity that has just ended, its start and its bytes

_LINE = 256
_DIGEST_BYTES = 64  # with its part's name


@dataclass(frozen=True)
class HandoffLayout:
    program: Program  # of the stage that gives
    layers: range  # that stage's, in the model

    @property
    def parts(self) -> dict[str, int]:
        program, rows = self.program, self.program.limits.rows
        sizes = {
            **dict.fromkeys(("given", "taken", "answered", "cache_bytes"), _LINE),
            "by_expert": 8 * len(self.layers) * program.experts.experts * TIERS,
            "by_row": 8 * rows * TIERS,
            "ids": 2 * self.layers.stop * rows * program.experts.top_k,
            "rows": sum(buffer.bytes_for(rows) for buffer in program.sent),
            "payload": max(program.page_bytes, program.state_bytes, _DIGEST_BYTES * len(program.buffers)),
        }
        return {name: math.ceil(size / _LINE) * _LINE for name, size in sizes.items()}

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())


class Count:
    """A doorbell that counts. One side calls `ring`, and the other `wait`, equally often."""

    def __init__(self, memory: Bytes, spin: bool, patience_s: float) -> None:
        self._bell = native.address(memory)
        self._spin_ns, self._patience_s = SPIN_NS * spin, patience_s
        self._count = 0

    def ring(self) -> None:
        self._count = (self._count + 1) & 0xFFFFFFFF
        native.host().bell_ring(self._bell, self._count)

    def wait(self, worker: str) -> None:
        self._count = (self._count + 1) & 0xFFFFFFFF
        if not native.host().bell_wait(self._bell, self._count, self._spin_ns, int(self._patience_s * 1e9)):
            raise StrataError(f"the {worker} worker did not answer within {self._patience_s:g} s")


class Handoff:
    """It holds one batch, so a stage can compute a second while the next stage is still busy."""

    def __init__(
        self, layout: HandoffLayout, memory: Bytes, workers: tuple[str, str], spin: bool, patience_s: float
    ) -> None:
        """`workers` are the giver and the taker."""
        self.layout, self.memory = layout, memory
        self.giver, self._taker = workers
        ends = itertools.pairwise(itertools.accumulate(layout.parts.values(), initial=0))
        parts = {name: memory[start:end] for name, (start, end) in zip(layout.parts, ends, strict=True)}
        self._given, self._taken, self.answered = (
            Count(parts[name], spin, patience_s) for name in ("given", "taken", "answered")
        )
        self.cache_bytes = parts["cache_bytes"].view(np.int64)[:1]
        self.payload = parts["payload"]  # a page, a state or digests, on their way to or from the primary
        shape = (len(layout.layers), layout.program.experts.experts, TIERS)
        self.by_expert = parts["by_expert"].view(np.int64)[: math.prod(shape)].reshape(shape)
        self._by_row = parts["by_row"].view(np.int64).reshape(-1, TIERS)
        self._ids, self._rows = parts["ids"].view(np.int16), parts["rows"]
        self._is_full = False

    def give(self, backend: Backend, counts: LookupCounts, record: Record) -> None:
        """Takes the rows out of a step that is over, with its lookups in this stage and those before."""
        if self._is_full:
            self._taken.wait(self._taker)
        start_ns, pieces = time.monotonic_ns(), self._pieces(backend, backend.program.sent)
        for address, memory in pieces:
            backend.read_into(memory, address)
        record("hand on", start_ns, sum(memory.nbytes for _, memory in pieces))
        self._by_row[: len(counts.by_row)], self._ids[: len(counts.ids)] = counts.by_row, counts.ids
        self._is_full = True
        self._given.ring()

    def take(self, backend: Backend, record: Record) -> LookupCounts:
        """Waits for the rows, and puts them into the batch that the back end has prepared."""
        self._given.wait(self.giver)
        start_ns, pieces = time.monotonic_ns(), self._pieces(backend, backend.program.received)
        for address, memory in pieces:
            backend.write(address, memory)
        record("hand in", start_ns, sum(memory.nbytes for _, memory in pieces))
        rows = backend.batch.rows
        lookups = self.layout.layers.stop * rows * backend.program.experts.top_k
        counts = LookupCounts(self._by_row[:rows].copy(), self._ids[:lookups].copy())
        self._taken.ring()
        return counts

    def _pieces(self, backend: Backend, buffers: list[Buffer]) -> list[tuple[int, NDArray[Any]]]:
        pieces, start, rows = [], 0, backend.batch.rows
        for buffer in buffers:
            size = buffer.size * min(rows, buffer.most_rows or rows)
            pieces.append((backend.address_of(buffer), self._rows[start : start + size]))
            start += buffer.bytes_for(rows)
        return pieces
