"""Chooses how many of a batch job's rows run at once, from their length and the steps' measured time."""

from strata.kernels.abi import PAGE
from strata.workers.memory_plan.throughput import ThroughputModel
from strata.workers.primary.sequence import Generation, Sequence
from strata.workers.runner import Runner

_PRIOR_COMPLETION = 256  # tokens
_REMEMBERED_ROWS = 32


class _RecentMean:
    def __init__(self) -> None:
        self.value, self.count = 0.0, 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, _REMEMBERED_ROWS)


class BatchSizer:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._limits = runner, runner.program.limits
        self._model = ThroughputModel(runner.program)
        self._prompt = _RecentMean()  # tokens that were not in the prefix cache, and so needed new pages
        self._completion = _RecentMean()

    def note_admitted(self, sequence: Sequence) -> None:
        self._prompt.add(sequence.pending)
        if isinstance(sequence, Generation) and not self._completion.count:
            self._completion.value = min(sequence.start.max_tokens, _PRIOR_COMPLETION)

    def note_ended(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            self._completion.add(max(sequence.generated, 0))

    def measure(self, rows: int, open_pages: int, seconds: float) -> None:
        self._model.measure(rows, self._cache_bytes(open_pages), seconds)

    def limit(self, running: int, waiting: int, used_pages: int) -> int:
        """How many requests should run now. Each is taken to grow to the usual length."""
        expected_pages = (self._prompt.value + self._completion.value) / PAGE + 0.5  # the last is half empty
        pages_each = max(expected_pages, used_pages / max(running, 1))
        most = max(1, min(running + waiting, self._limits.slots, int(self._limits.pages / pages_each)))
        return self._model.best_count(most, lambda count: self._cache_bytes(count * pages_each))

    def _cache_bytes(self, pages: float) -> float:
        reserved = self._limits.reserved_pages
        borrowed = 0 if reserved is None else max(pages - reserved, 0)
        return self._runner.cache_bytes - borrowed * self._runner.program.page_bytes
