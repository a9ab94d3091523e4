"""Decides which drafts are worth a row, from the measured time of steps with and without them.

Costs and gains are in tokens: a cost is the tokens that the same time yields at the present speed. A draft
gets a row if its chance of being accepted exceeds the cost of that row. So the more drafting has sped things
up, the surer a further draft must be.
"""

import time
from collections.abc import Iterable

from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.specs import RunSpec

_PRIOR_COST = 0.35
_PRIOR_PASS_SHARE = 0.1  # of a step, for a pass of the MTP layer
_LEARNING_RATE = 0.1
_FORGETTING_RATE = 0.002  # without it, a cost that once measured high would never be measured again
_SPEED_MEMORY = 0.97  # of the sums below, from one step to the next
_HIGHEST_COST = 0.9  # that a speed-up can lead to, so that a sure draft is always tried
_PLAIN_PERIOD = 64  # the MTP layer always has a draft, so a step without any is taken on purpose


class Speculation:
    def __init__(self, run: RunSpec, scheduler: Scheduler, mtp: MtpDrafter | None) -> None:
        self._run = run
        self._scheduler = scheduler
        self._mtp = mtp
        self._plain_seconds: dict[int, float] = {}  # of a step without drafts, by its rows
        self._draft_costs: dict[int, float] = {}  # of a draft's row at the speed without drafts, likewise
        self._since_plain: dict[int, int] = {}  # steps since the last without drafts, by rows
        self._pass_share = _PRIOR_PASS_SHARE
        # Decaying sums: the tokens of one request, and their time in steps without drafts.
        self._tokens = self._plain_steps = 1.0
        self._speed_up = 1.0

    def row_cost(self, rows: int) -> float:
        """Of a draft in a batch of so many other rows, at the speed without drafts."""
        return self._draft_costs.get(rows, _PRIOR_COST)

    def add_drafts(self, batch: ScheduledBatch) -> None:
        room = batch.draft_room
        rows = len(batch.sequences) if batch.decodes else sum(each.rows for each in batch.sequences)
        if self._mtp and batch.decodes and self._since_plain.get(rows, _PLAIN_PERIOD) >= _PLAIN_PERIOD:
            return
        cost = self.row_cost(rows)
        cost = max(cost, min(cost * self._speed_up, _HIGHEST_COST))
        chained: list[tuple[ScheduledSequence, Generation]] = []
        for scheduled in batch.sequences:
            generation = scheduled.sequence
            if not (room and scheduled.decodes and isinstance(generation, Generation)):
                break
            limit = min(self._limit(generation), room)
            drafts = generation.drafter.propose(limit) if generation.drafter else []
            if self._mtp and generation in self._mtp.chains and limit:
                chain, deeper_cost = self._mtp.chains[generation], cost + self._pass_share * self._speed_up
                if drafts and drafts[0][0] == chain.tokens[0]:
                    drafts[0] = chain.tokens[0], max(drafts[0][1], chain.chances[0])
                hoped = [chain.chances[0], *[self._mtp.chance] * (limit - 1)]
                suffix_gain = self._gain((chance for _, chance in drafts), cost, cost)
                if self._gain(hoped, cost, deeper_cost) > suffix_gain:
                    drafts = [(chain.tokens[0], chain.chances[0])]
                    chained.append((scheduled, generation))
            for token, chance in drafts:
                if not self._add(scheduled, token, chance, cost):
                    break
            room -= len(scheduled.drafts)
        if self._mtp and chained:
            self._lengthen(self._mtp, [each for each in chained if each[0].drafts], room, rows, cost)

    def measure(self, batch: ScheduledBatch, seconds: float) -> None:
        """Learns from the time of a decode step."""
        rows, drafts = len(batch.sequences), batch.rows - len(batch.sequences)
        cost, plain = self.row_cost(rows), self._plain_seconds.get(rows)
        if drafts == 0:
            # A stall, such as the first step's, must not make drafts look free for long.
            self._plain_seconds[rows] = (
                min(plain + (seconds - plain) * _LEARNING_RATE, 1.5 * seconds) if plain else seconds
            )
            self._draft_costs[rows] = cost + (_PRIOR_COST - cost) * _FORGETTING_RATE
            self._since_plain[rows] = 0
        elif plain:
            measured = min(max((seconds / plain - 1) * rows / drafts, 0.0), 1.0)
            self._draft_costs[rows] = cost + (measured - cost) * _LEARNING_RATE
            self._since_plain[rows] += 1
        if plain:
            tokens = sum(each.committed for each in batch.sequences) / rows if drafts else 1
            self._tokens = self._tokens * _SPEED_MEMORY + tokens
            self._plain_steps = self._plain_steps * _SPEED_MEMORY + (seconds / plain if drafts else 1)
            self._speed_up = max(self._tokens / self._plain_steps, 1.0)
        self._pass_share += (_PRIOR_PASS_SHARE - self._pass_share) * _FORGETTING_RATE

    def _lengthen(
        self,
        mtp: MtpDrafter,
        chained: list[tuple[ScheduledSequence, Generation]],
        room: int,
        rows: int,
        cost: float,
    ) -> None:
        """Runs the MTP layer again for as long as its next drafts are likely to pay for that."""
        while mtp.chance >= self._run.min_p:
            chained = [
                (scheduled, generation)
                for scheduled, generation in chained
                if scheduled.draft_chance * mtp.chance > cost
                and len(scheduled.drafts) < self._limit(generation)
            ][:room]
            gain = sum(scheduled.draft_chance * mtp.chance - cost for scheduled, _ in chained)
            if gain <= self._pass_share * self._speed_up * rows:
                return
            began = time.perf_counter()
            mtp.extend([generation for _, generation in chained])
            if plain := self._plain_seconds.get(rows):
                share = min((time.perf_counter() - began) / plain, 1.0)
                self._pass_share += (share - self._pass_share) * _LEARNING_RATE
            chained = [
                (scheduled, generation)
                for scheduled, generation in chained
                if self._add(
                    scheduled, mtp.chains[generation].tokens[-1], mtp.chains[generation].chances[-1], cost
                )
            ]
            room -= len(chained)

    def _limit(self, generation: Generation) -> int:
        """The most drafts that it can use in one step."""
        return min(self._run.speculation_rows - 1, generation.start.max_tokens - generation.generated - 1)

    def _gain(self, chances: Iterable[float], first_cost: float, later_cost: float) -> float:
        """The expected tokens from drafts with these chances, less their cost."""
        gain, reached, cost = 0.0, 1.0, first_cost
        for chance in chances:
            reached *= chance
            if chance < self._run.min_p or reached < cost:
                break
            gain, cost = gain + reached - cost, later_cost
        return gain

    def _add(self, scheduled: ScheduledSequence, token: int, chance: float, cost: float) -> bool:
        """Appends a draft if it pays and has a page. Returns whether it did."""
        assert isinstance(scheduled.sequence, Generation)
        if token in scheduled.sequence.start.stop_ids:  # nothing follows it, so its row would be wasted
            return False
        positions = len(scheduled.sequence.tokens) + len(scheduled.drafts) + 1
        if chance < self._run.min_p or scheduled.draft_chance * chance < cost:
            return False
        if not self._scheduler.reserve(scheduled.sequence, positions):
            return False
        scheduled.drafts.append(token)
        scheduled.logits_rows += 1
        scheduled.draft_chance *= chance
        return True
