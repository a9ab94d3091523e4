"""What can wait until the next pass is running: tokens go out, and lookups and times are counted."""

from collections import deque

from strata.kernels.offload.exchange import Tally
from strata.workers import messages as mail
from strata.workers.channel import Post
from strata.workers.primary.sequence import Generation, Part
from strata.workers.primary.stats import Ledger
from strata.workers.specs import ROUTER


class Books:
    def __init__(self, ledger: Ledger, post: Post) -> None:
        self._ledger = ledger
        self._post = post
        self._unsettled: deque[tuple[list[Part], Tally]] = deque()

    def enter(self, parts: list[Part], tally: Tally) -> None:
        """Takes a step that is over. Over stages, one that picks nothing may be counted later."""
        self._unsettled.append((parts, tally))

    def settle(self) -> None:
        """Must come before the ledger's next tally, any other mail to the router, and any long wait."""
        while self._unsettled and self._unsettled[0][1].is_counted:
            self._settle(*self._unsettled.popleft())

    def _settle(self, parts: list[Part], tally: Tally) -> None:
        by_row, row, all_lookups = tally.by_row, 0, mail.Lookups()
        for part in parts:
            sequence, end = part.sequence, row + part.rows + len(part.drafts)
            lookups = mail.Lookups(*(by_row[row] if end == row + 1 else by_row[row:end].sum(axis=0)).tolist())
            row, all_lookups = end, all_lookups + lookups
            if isinstance(sequence, Generation):
                sequence.lookups += lookups
                for token, logprobs in part.picked:
                    self._post.send(ROUTER, mail.Token(sequence.request, token, sequence.lookups, logprobs))
                    sequence.lookups = mail.Lookups()
                self._ledger.drafts.offered += len(part.drafts)
                self._ledger.drafts.accepted += max(part.committed - part.rows, 0)
            if part.last_word:
                self._post.send(ROUTER, part.last_word)
        decodes = all(part.decodes for part in parts)
        self._ledger.add_round(decodes, row, sum(part.committed for part in parts), all_lookups)
