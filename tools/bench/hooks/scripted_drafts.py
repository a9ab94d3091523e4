"""Makes a stand-in's MTP drafts right at a given rate. The layer still runs, so drafting costs its time."""

import random
from typing import Any


def patch(mtp: Any, right: float) -> None:
    take_drafts, generator = mtp.MtpDrafter._take_drafts, random.Random(0)

    def take_scripted_drafts(self: Any, generations: list[Any]) -> None:
        take_drafts(self, generations)
        for generation in generations:
            drafts = self.chains[generation].tokens
            previous = drafts[-2] if len(drafts) > 1 else generation.tokens[-1]
            # A stand-in counts upwards. A wrong draft is a neighbouring id, which routes like a likely token.
            drafts[-1] = previous + 1 if generator.random() < right else previous - 1

    mtp.MtpDrafter._take_drafts = take_scripted_drafts
