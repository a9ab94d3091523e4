"""A request as the primary keeps it, and its share of one batch."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from strata.workers import messages
from strata.workers.primary.cache.page_tree import Page
from strata.workers.primary.cache.snapshots import token_key
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.speculation.suffix import Drafter


@dataclass(slots=True)
class RequestStats:
    cached_tokens: int | None = None  # at its first admission
    queued_s: float | None = None
    drafted: int = 0
    accepted: int = 0
    lookups: messages.Lookups = field(default_factory=messages.Lookups)
    lookups_by_token: list[messages.Lookups] = field(default_factory=list)  # running totals

    def end(self, kept_tokens: int) -> None:
        """Tokens that were generated past a stop string do not count."""
        del self.lookups_by_token[kept_tokens:]

    def ended(self, request: int, state_hash: dict[str, str] | None) -> messages.Ended:
        return messages.Ended(
            request,
            state_hash,
            cached_tokens=self.cached_tokens or 0,
            lookups=self.lookups_by_token[-1] if self.lookups_by_token else messages.Lookups(),
            drafted=self.drafted,
            accepted=self.accepted,
            queued_s=self.queued_s or 0.0,
        )


@dataclass(eq=False)
class Sequence:
    request: int
    tokens: list[int]
    arrival: float = field(default_factory=time.perf_counter)  # earlier requests have priority
    computed: int = 0  # tokens whose state is on the device
    published: int = 0  # those of them that other requests can find in the prefix cache
    slot: int | None = None  # None while it waits
    pages: list[Page] = field(default_factory=list)
    last_snapshot: int = 0  # the position at which its recurrent state was last saved
    # The positions at which to save it next. The value says whether another prompt shares that prefix.
    snapshot_positions: dict[int, bool] = field(default_factory=dict)
    stats: RequestStats = field(default_factory=RequestStats)

    @property
    def pending(self) -> int:
        """The rows that are still to compute."""
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the prefix cache."""
        return 0

    @property
    def decodes(self) -> bool:
        """Whether its only pending row is the token that it sampled last."""
        return False

    @property
    def page_table(self) -> list[int]:
        return [page.physical for page in self.pages if page.physical is not None]

    def attended(self, rows: int) -> int:
        """The positions that its next rows attend to, summed over the rows."""
        return rows * (2 * self.computed + rows + 1) // 2

    def forget_state(self) -> None:
        self.slot, self.pages, self.snapshot_positions = None, [], {}
        self.computed = self.published = self.last_snapshot = 0


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    start: messages.Start
    sampler: Sampler
    drafter: Drafter | None = None
    finished: bool = False  # it samples no more, and `tokens` holds only those that need state

    @property
    def reusable(self) -> int:
        return len(self.tokens) - (not self.finished)  # the last row must run, for its logits

    @property
    def decodes(self) -> bool:
        return len(self.start.tokens) <= self.computed == len(self.tokens) - 1 and not self.finished

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.start.tokens)

    @cached_property
    def prompt_key(self) -> bytes:
        return token_key(self.start.tokens)

    def is_past(self, kept_tokens: int) -> bool:
        """Whether it has more state than a completion of so many tokens needs."""
        return self.computed > len(self.start.tokens) + max(kept_tokens - 1, 0)

    def finish(self, kept_tokens: int) -> None:
        """The completion's last token is never fed to the model, so it is dropped too."""
        self.finished = True
        del self.tokens[len(self.start.tokens) + kept_tokens - 1 :]
        self.computed = min(self.computed, len(self.tokens))


@dataclass(eq=False, kw_only=True)
class Scoring(Sequence):
    """Asks for the log-probability of each token, so every row needs its logits."""

    score: messages.Score
    logprobs: list[float] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)
    logits: bytearray = field(default_factory=bytearray)

    def forget_state(self) -> None:
        super().forget_state()
        self.logprobs, self.top, self.logits = [], [], bytearray()


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's rows in a batch. Its drafts follow them."""

    sequence: Sequence
    rows: int
    kept: int  # the first rows, which advance the recurrent state at once; the others go to the journal
    logits_rows: int  # counted from its end, drafts included
    decodes: bool
    drafts: list[int] = field(default_factory=list)
    draft_chance: float = 1.0  # that all its drafts are right
    journal_line: int = 0  # of its first row that is not kept
    # The step's result:
    sampled: int = 0  # new tokens
    committed: int = 0  # its rows, and the accepted drafts
    is_done: bool = False  # it has been scored or has failed, so no End will come


@dataclass(slots=True)
class ScheduledBatch:
    sequences: list[ScheduledSequence]  # those that decode come first
    decodes: bool  # whether they all do
    draft_room: int  # the most drafts that it can still take
    # Set when it runs:
    rows: int = 0  # drafts included
    advance: int = 0  # the most rows of one sequence, or what the last step committed of each with drafts
