"""What can wait until the next pass is running: tokens go out, and lookups and times are counted."""

from collections import deque

from strata.kernels.offload.exchange import LookupCounts
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.primary.sequence import Generation, ScheduledSequence
from strata.workers.primary.stats import Stats
from strata.workers.specs import ROUTER


class PendingOutputs:
    def __init__(self, stats: Stats, channel: Channel) -> None:
        self._stats = stats
        self._channel = channel
        self._unsettled: deque[tuple[list[ScheduledSequence], LookupCounts]] = deque()

    def enter(self, parts: list[ScheduledSequence], tally: LookupCounts) -> None:
        """Takes a step that is over. Over stages, one that picks nothing may be counted later."""
        self._unsettled.append((parts, tally))

    def settle(self) -> None:
        """Must come before the stats's next tally, any other messages to the router, and any long wait."""
        while self._unsettled and self._unsettled[0][1].is_counted:
            self._settle(*self._unsettled.popleft())

    def _settle(self, parts: list[ScheduledSequence], tally: LookupCounts) -> None:
        by_row, row, all_lookups = tally.by_row, 0, messages.Lookups()
        for part in parts:
            sequence, end = part.sequence, row + part.rows + len(part.drafts)
            lookups = messages.Lookups(
                *(by_row[row] if end == row + 1 else by_row[row:end].sum(axis=0)).tolist()
            )
            row, all_lookups = end, all_lookups + lookups
            if isinstance(sequence, Generation):
                sequence.lookups += lookups
                for token, logprobs in part.sampled:
                    self._channel.send(ROUTER, messages.Token(sequence.request, token, logprobs))
                self._stats.drafts.offered += len(part.drafts)
                self._stats.drafts.accepted += max(part.committed - part.rows, 0)
            if part.final_message:
                self._channel.send(ROUTER, part.final_message)
        decodes = all(part.decodes for part in parts)
        self._stats.add_round(decodes, row, sum(part.committed for part in parts), all_lookups)
