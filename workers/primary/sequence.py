"""A request, as the primary keeps it."""

from dataclasses import dataclass, field
from functools import cached_property

from strata.workers import messages
from strata.workers.primary.cache.pages import Page
from strata.workers.primary.cache.snapshots import token_key
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.speculation.suffix import Drafter


@dataclass(eq=False)
class Sequence:
    request: int
    tokens: list[int]
    computed: int = 0  # tokens whose state is in its pages
    filed: int = 0  # those of them that the prefix cache has been told of
    slot: int | None = None  # None while it waits for pages
    pages: list[Page] = field(default_factory=list)
    saved: int = 0  # the position of its recurrent state's last snapshot
    snapshot_positions: dict[int, bool] = field(
        default_factory=dict
    )  # those of the next ones; true for a fork

    @property
    def pending(self) -> int:
        """Rows to compute."""
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the prefix cache."""
        return 0

    @property
    def decodes(self) -> bool:
        """Whether all that it lacks is the row of a token that it has drawn."""
        return False

    def attended(self, rows: int) -> int:
        """The positions that its next rows attend to, together."""
        return rows * (2 * self.computed + rows + 1) // 2

    def forget_state(self) -> None:
        self.slot, self.pages, self.snapshot_positions = None, [], {}
        self.computed = self.filed = self.saved = 0

    @property
    def places(self) -> list[int]:
        return [page.place for page in self.pages if page.place is not None]


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    start: messages.Start
    sampler: Sampler
    drafter: Drafter | None
    cached_tokens: int | None = None
    lookups: messages.Lookups = field(default_factory=messages.Lookups)  # since its last token
    finished: bool = False  # it takes no more tokens, and `tokens` is cut to those that need state

    @property
    def reusable(self) -> int:
        return len(self.tokens) - (not self.finished)  # the last row gives the logits

    @property
    def decodes(self) -> bool:
        return len(self.start.tokens) <= self.computed == len(self.tokens) - 1 and not self.finished

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.start.tokens)

    @cached_property
    def prompt_text(self) -> bytes:
        return token_key(self.start.tokens)

    def is_past(self, kept_tokens: int) -> bool:
        """Whether it has state for more than an answer of so many tokens needs."""
        return self.computed > len(self.start.tokens) + max(kept_tokens - 1, 0)

    def finish(self, kept_tokens: int) -> None:
        self.finished = True
        del self.tokens[len(self.start.tokens) + kept_tokens - 1 :]
        self.computed = min(self.computed, len(self.tokens))


@dataclass(eq=False, kw_only=True)
class Scoring(Sequence):
    logprobs: list[float] = field(default_factory=list)
    logits: bytearray | None = None

    def forget_state(self) -> None:
        super().forget_state()
        self.logprobs.clear()
        if self.logits:
            self.logits.clear()


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's rows in a batch. Its outputs are those of its last rows."""

    sequence: Sequence
    rows: int  # without the drafts
    kept: int  # those of them that advance the recurrent state in the step itself
    outputs: int
    decodes: bool  # its one row is an answer's latest token
    drafts: list[int] = field(default_factory=list)
    reached: float = 1.0  # the chance that they all are right
    line: int = 0  # in the journal, of its first row that is not kept
    # What came of it:
    committed: int = 0  # its rows and the accepted drafts
    sampled: list[tuple[int, messages.TokenLogprobs | None]] = field(default_factory=list)
    final_message: messages.Refused | messages.Scored | None = None  # the primary is done with the sequence
