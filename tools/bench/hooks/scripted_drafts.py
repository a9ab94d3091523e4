"""Makes a stand-in's MTP drafts right at a given rate. The layer still runs, so drafting costs its time."""

import random
from typing import Any

# A wrong draft is the id so far back. It must miss the expert cache as often as a new token would, and a
# neighbouring id would find its experts there.
_WRONG_DISTANCE = 32


def patch(mtp: Any, right: float) -> None:
    take_drafts, generator = mtp.MtpDrafter._take_drafts, random.Random(0)

    def take_scripted_drafts(self: Any, generations: list[Any]) -> None:
        take_drafts(self, generations)
        for generation in generations:
            drafts = self.chains[generation].tokens
            previous = drafts[-2] if len(drafts) > 1 else generation.tokens[-1]
            is_right = generator.random() < right  # a stand-in counts upwards
            drafts[-1] = previous + 1 if is_right else abs(previous - _WRONG_DISTANCE)

    mtp.MtpDrafter._take_drafts = take_scripted_drafts
