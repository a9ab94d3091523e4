"""Decides how many drafts are worth a row, from the measured time of steps with and without them."""

from strata.kernels.abi import MAX_OUTPUTS
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, Part
from strata.workers.specs import RunSpec

_PRIOR_COST = 0.35
_LEARNING_RATE = 0.1
_FORGETTING_RATE = 0.002  # without it, a cost that once measured high would never be measured again


class Speculation:
    def __init__(self, run: RunSpec, scheduler: Scheduler) -> None:
        self._run = run
        self._scheduler = scheduler
        self._plain_seconds: dict[int, float] = {}  # of a step without drafts, by its rows
        self._draft_costs: dict[int, float] = {}  # a draft's time over that of such a step's token, likewise

    def add_drafts(self, parts: list[Part], room: int) -> None:
        rows, outputs = sum(part.rows for part in parts), sum(part.outputs for part in parts)
        room = min(room, MAX_OUTPUTS - outputs)
        cost = self._draft_costs.get(rows, _PRIOR_COST)
        for part in parts:
            sequence = part.sequence
            if not (
                isinstance(sequence, Generation) and sequence.drafter and part.outputs and sequence.generated
            ):
                continue
            limit = min(self._run.window - 1, sequence.start.max_tokens - sequence.generated - 1, room)
            reached = 1.0
            for token, chance in sequence.drafter.propose(limit):
                reached *= chance
                positions = len(sequence.tokens) + len(part.drafts) + 1
                if (
                    chance < self._run.min_p
                    or reached < cost
                    or not self._scheduler.reserve(sequence, positions)
                ):
                    break
                part.drafts.append(token)
            part.outputs += len(part.drafts)
            room -= len(part.drafts)

    def measure(self, rows: int, drafts: int, seconds: float) -> None:
        """Takes the time of a decode step of `rows` rows and `drafts` more."""
        cost, plain = self._draft_costs.get(rows, _PRIOR_COST), self._plain_seconds.get(rows)
        if drafts == 0:
            self._plain_seconds[rows] = plain + (seconds - plain) * _LEARNING_RATE if plain else seconds
            self._draft_costs[rows] = cost + (_PRIOR_COST - cost) * _FORGETTING_RATE
        elif plain:
            measured = min(max((seconds / plain - 1) * rows / drafts, 0.0), 1.0)
            self._draft_costs[rows] = cost + (measured - cost) * _LEARNING_RATE
