"""What an Engine gives back."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Self

from msgspec import Struct

from strata.model.text.chat import Delta
from strata.workers.messages import Result, Usage

__all__ = ["Health", "Result", "Score", "Stream", "Usage"]


class Score(Struct, frozen=True, kw_only=True):
    tokens: int
    predicted: int  # all but the first token of each piece
    perplexity: float


class Health(Struct, frozen=True, kw_only=True):
    ok: bool
    error: str | None
    pids: dict[str, int]  # by worker
    description: str  # where the model runs


class Stream:
    """The pieces of one answer's content, as they come. Joined, they equal `result.text`."""

    def __init__(
        self, future: Future[Result], deltas: queue.SimpleQueue[Delta | None], cancel: Callable[[], None]
    ) -> None:
        self._future = future
        self._deltas = deltas
        self._cancel = cancel
        future.add_done_callback(lambda _: deltas.put(None))

    @property
    def result(self) -> Result:
        """Waits for the answer's end."""
        return self._future.result()

    def deltas(self) -> Iterator[Delta]:
        """The reasoning, content and calls, in place of the content alone."""
        yield from iter(self._deltas.get, None)
        self._deltas.put(None)  # for the next caller
        self._future.result()  # raises if the request failed

    def close(self) -> None:
        """Cancels the rest of the answer."""
        if not self._future.done():
            self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.kind == "content")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
