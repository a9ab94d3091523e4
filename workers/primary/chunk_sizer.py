"""Chooses how many rows a batch with prefill may have, from the measured time of earlier ones."""

import itertools
import math
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_NARROWEST = 64
_FEWEST_MEASURED = 17  # rows; smaller batches run on other kernels
_SAMPLES = 4  # of each power of two, so that one common width does not push out the others
_TOLERANCE = 1.1  # a prompt may take so much longer, so that the requests that decode beside it stall less


class ChunkSizer:
    """A batch's time is fitted as the sum of four terms, none negative: a constant, the square root of its
    rows (further rows touch ever fewer new experts), its rows, and the positions that they attend to.

    So a wider batch is never slower for each row. But its buffers evict more experts, which must be fetched
    again, and the requests that decode wait longer for each token.
    """

    def __init__(
        self,
        ceiling: int,
        refill_seconds: Callable[[int], float],
        batch_job: bool = False,
        most_rows: Callable[[int], int] = lambda _: 0,
    ) -> None:
        """`refill_seconds` is the cost of the experts that a batch of so many rows would evict.

        `most_rows` may let a longer prefill exceed the ceiling, so that it fetches the experts less often.
        """
        self._ceiling, self._most_rows = ceiling, most_rows
        self._latency_counts = not batch_job
        self._refill_seconds = refill_seconds
        self._samples: dict[int, deque[tuple[int, int, float]]] = {}
        self._costs: list[float] | None = None

    def measure(self, rows: int, attended: int, seconds: float) -> None:
        if rows >= _FEWEST_MEASURED:
            samples = self._samples.setdefault((rows - 1).bit_length(), deque(maxlen=_SAMPLES))
            samples.append((rows, attended, seconds))
            self._costs = None

    def width(self, rows: int, attended: int, decoding: int) -> int:
        """For the next batch, when `rows` of prefill are pending and so many requests decode."""
        if rows > self._ceiling and not decoding and (most := self._most_rows(rows)) > self._ceiling:
            return most
        if rows + decoding <= _NARROWEST or max(self._samples, default=0) - min(self._samples, default=0) < 2:
            return self._ceiling  # similar widths cannot separate a batch's cost from a row's
        # The fit is trusted only down to half of the narrowest measured width.
        narrowest = max(_NARROWEST, 2 * decoding, 1 << min(self._samples) - 1)
        if self._ceiling <= narrowest:
            return self._ceiling
        powers = [1 << power for power in reversed(range((self._ceiling - 1).bit_length()))]
        widths = [self._ceiling, *(width for width in powers if width >= narrowest)]
        seconds = {width: self._seconds(rows, attended, width, decoding) for width in widths}
        best = min(widths, key=seconds.__getitem__)
        if decoding and self._latency_counts:
            return min(width for width in widths if seconds[width] <= _TOLERANCE * seconds[best])
        return best

    def _seconds(self, rows: int, attended: int, width: int, decoding: int) -> float:
        if self._costs is None:
            self._costs = _fit(list(itertools.chain(*self._samples.values())))
        per_batch, per_root, per_row, per_position = self._costs
        full, rest = divmod(rows, width - decoding)
        seconds = per_row * rows + per_position * attended + full * (per_batch + per_root * math.sqrt(width))
        if rest:
            seconds += per_batch + per_root * math.sqrt(rest + decoding)
        return seconds + self._refill_seconds(min(width, rows + decoding))


def _fit(samples: list[tuple[int, int, float]]) -> list[float]:
    """Non-negative least squares, by trying each subset of terms. Relative errors play down stalls."""
    rows, attended, seconds = np.array(samples, np.float64).T
    terms = np.stack([np.ones_like(rows), np.sqrt(rows), rows, attended + 1], axis=1) / seconds[:, None]
    scales = terms.max(axis=0)
    terms /= scales
    best: NDArray[np.float64] = np.zeros(4)
    least = math.inf
    for count in range(1, min(len(samples), 4) + 1):
        for chosen in map(list, itertools.combinations(range(4), count)):
            costs = np.zeros(4)
            costs[chosen] = np.linalg.lstsq(terms[:, chosen], np.ones_like(rows))[0]
            error = float(np.square(terms @ costs - 1).sum())
            if costs.min() >= 0 and error < least - 1e-9:
                best, least = costs, error
    return [float(cost) for cost in best / scales]
