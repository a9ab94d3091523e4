"""What an Engine gives back."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, Self

from msgspec import Struct

from strata.workers.messages import Lookups, Thought, TokenLogprobs


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Result(Struct, frozen=True, kw_only=True):
    text: str
    tokens: list[int]  # ends with the stop id, if there was one; `text` leaves that out
    finish_reason: Literal["stop", "length", "cancelled"]
    usage: Usage
    lookups: Lookups
    seed: int | None  # None for a greedy request
    logprobs: list[TokenLogprobs] | None  # one for each token, on request
    state_hash: dict[str, str] | None
    # From the request's arrival to that of its first and its last token.
    first_token_s: float
    last_token_s: float


class ChatResult(Result, frozen=True, kw_only=True):
    """With what the HTTP protocols need besides."""

    spellings: dict[int, bytes]  # of the tokens that `logprobs` names
    stop: str | int | None  # the stop string or id that ended it
    thought: Thought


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
    """The pieces of one answer, as they come. Joined, they equal `result.text`."""

    def __init__(
        self, future: Future[Result], pieces: queue.SimpleQueue[str | None], cancel: Callable[[], None]
    ) -> None:
        self._future = future
        self._pieces = pieces
        self._cancel = cancel
        future.add_done_callback(lambda _: pieces.put(None))

    @property
    def result(self) -> Result:
        """Waits for the answer's end."""
        return self._future.result()

    def close(self) -> None:
        """Cancels the rest of the answer."""
        if not self._future.done():
            self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = self._pieces.get()
        if piece is None:
            self._pieces.put(None)  # for the next caller
            self._future.result()  # raises if the request failed
            raise StopIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
