"""Decides which drafts are worth a row.

Gains and costs are in tokens. A draft gains its chance of being accepted, and costs the tokens that its time
yields at the present speed. So the more drafting has sped things up, the surer a further draft must be.
"""

import time
from dataclasses import dataclass

from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence
from strata.workers.primary.speculation.costs import StepCosts
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.specs import RunSpec

_SURE = 0.9  # a draft with this chance is tried whatever the times say


@dataclass(slots=True)
class _Proposal:
    """The drafts that could follow those that a request has in the batch."""

    scheduled: ScheduledSequence
    generation: Generation
    drafts: list[tuple[int, float]]  # each with its chance of being right if those before it are
    unmade: int = 0  # further ones that the MTP layer could make, with a pass for each
    chosen: int = 0  # of both kinds


class Speculation:
    def __init__(self, run: RunSpec, scheduler: Scheduler, mtp: MtpDrafter | None) -> None:
        self._run = run
        self._scheduler = scheduler
        self._mtp = mtp
        self._costs: dict[int, StepCosts] = {}  # by the number of requests
        self._beside_prefill = StepCosts(1)  # it keeps to the priors

    def costs(self, batch: ScheduledBatch) -> StepCosts:
        if not batch.decodes:
            return self._beside_prefill
        if (requests := len(batch.sequences)) not in self._costs:
            self._costs[requests] = StepCosts(requests)
        return self._costs[requests]

    def add_drafts(self, batch: ScheduledBatch) -> None:
        costs, room = self.costs(batch), batch.draft_room
        # The MTP layer always has a draft, so now and then a step without any is taken on purpose.
        if not room or (self._mtp and costs.lacks_plain_steps):
            return
        proposals = [
            proposal
            for each in batch.sequences
            if each.decodes and (proposal := self._propose(each, costs, room))
        ]
        added, tokens = 0, 0.0
        while proposals:
            self._choose(proposals, costs, added, room)
            growing = []
            for proposal in proposals:
                chances = self._add(proposal)
                added, tokens = added + len(chances), tokens + sum(chances)
                if len(chances) == len(proposal.drafts) < proposal.chosen:
                    growing.append(proposal)
            proposals = self._lengthen(growing, costs) if growing else []
        costs.learn_gain(added, tokens)

    def measure(self, batch: ScheduledBatch, seconds: float) -> None:
        """Learns from the time of a decode step."""
        drafts, tokens = batch.rows - len(batch.sequences), sum(each.committed for each in batch.sequences)
        self.costs(batch).learn_step(drafts, seconds, tokens)

    def start_chains(self, batch: ScheduledBatch) -> None:
        """Has the MTP layer make the first drafts for the next step, before this one's states are lost."""
        if self._mtp and self._mtp.chains:
            self._extend(list(self._mtp.chains), self.costs(batch))

    def _propose(self, scheduled: ScheduledSequence, costs: StepCosts, room: int) -> _Proposal | None:
        """The better of what its two drafters offer."""
        generation = scheduled.sequence
        assert isinstance(generation, Generation)
        limit = min(
            self._run.speculation_rows - 1, generation.start.max_tokens - generation.generated - 1, room
        )
        drafts = generation.drafter.propose(limit) if generation.drafter else []
        if not (limit and self._mtp and (chain := self._mtp.chains.get(generation))):
            return _Proposal(scheduled, generation, drafts) if drafts else None
        from_layer = _Proposal(scheduled, generation, [(chain.tokens[0], chain.chances[0])], limit - 1)
        if not drafts:
            return from_layer
        if drafts[0][0] == chain.tokens[0]:
            drafts[0] = chain.tokens[0], max(drafts[0][1], chain.chances[0])
        from_text = _Proposal(scheduled, generation, drafts)
        return max(from_text, from_layer, key=lambda each: self._choose([each], costs, 0, room))

    def _choose(self, proposals: list[_Proposal], costs: StepCosts, added: int, room: int) -> float:
        """Chooses the likeliest drafts, as many as gain the most beside those `added`. Returns that gain.

        It looks past a draft that does not pay, as the rows after a costly one may be cheap.
        """
        least, hoped = self._run.min_p, self._mtp.chance if self._mtp else 0.0
        candidates = []
        for index, proposal in enumerate(proposals):
            reached, made, proposal.chosen = proposal.scheduled.draft_chance, len(proposal.drafts), 0
            for number in range(made + proposal.unmade):
                if (chance := proposal.drafts[number][1] if number < made else hoped) < least:
                    break
                reached *= chance
                candidates.append((-reached, number + 1 - made, index))
        candidates.sort()

        start, tokens, passes = costs.time(added), 0.0, 0
        best_gain, best_count = 0.0, 0
        for count, (rank, own_passes, _) in enumerate(candidates[: room - added], 1):
            tokens, passes = tokens - rank, max(passes, own_passes)
            gain = tokens - costs.speed * (costs.time(added + count) - start + passes * costs.pass_time)
            if gain > best_gain or (-rank >= _SURE and own_passes <= 0):
                best_gain, best_count = gain, count
        for _, _, index in candidates[:best_count]:
            proposals[index].chosen += 1
        return best_gain

    def _add(self, proposal: _Proposal) -> list[float]:
        """Puts its chosen drafts into the batch, as far as they get pages. Returns their chances."""
        scheduled, generation, chances = proposal.scheduled, proposal.generation, []
        for token, chance in proposal.drafts[: proposal.chosen]:
            if token in generation.start.stop_ids:  # nothing follows it, so its row would be wasted
                break
            if not self._scheduler.reserve(generation, len(generation.tokens) + len(scheduled.drafts) + 1):
                break
            scheduled.drafts.append(token)
            scheduled.logits_rows += 1
            scheduled.draft_chance *= chance
            chances.append(scheduled.draft_chance)
        return chances

    def _lengthen(self, proposals: list[_Proposal], costs: StepCosts) -> list[_Proposal]:
        """Has the MTP layer make the next draft of each."""
        assert self._mtp
        self._extend([each.generation for each in proposals], costs)
        for each in proposals:
            chain = self._mtp.chains[each.generation]
            each.drafts, each.unmade = [(chain.tokens[-1], chain.chances[-1])], each.unmade - 1
        return proposals

    def _extend(self, generations: list[Generation], costs: StepCosts) -> None:
        assert self._mtp
        began = time.perf_counter()
        self._mtp.extend(generations)
        costs.learn_pass(time.perf_counter() - began)
