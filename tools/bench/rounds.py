"""Times Strata and llama.cpp in turns, so that whatever else the machine does falls on both."""

import time
from collections.abc import Sequence

import msgspec

from strata.pipeline import display
from strata.pipeline.engine import Engine
from strata.shm.errors import StrataError
from strata.tools.bench.peer import Peer
from strata.tools.bench.peer_messages import Setting, Time, TimeTogether
from strata.tools.bench.report import PromptTraffic, Side
from strata.tools.bench.workload import Figure, FreshPrompts

_SETTLE_S = 0.1  # for the last side's threads to stop spinning
# A llama.cpp setting is dropped below this share of the best one's rate: after the warm-up, and later.
_HOPELESS = (0.75, 0.9)


def _record(figure: Figure, rates: list[tuple[Side, float]]) -> None:
    """Also says them, so that a run that is stopped leaves its figures behind. Strata's comes first."""
    for side, rate in rates:
        side.rates.setdefault(figure.name, []).append(rate)
    own, *others = (rate for _, rate in rates)
    peer = f", llama.cpp {max(others):,.1f}" if others else ""
    display.say(f"{figure.name}: Strata {own:,.1f}{peer} tokens/s")


class Rounds:
    def __init__(self, engine: Engine, figures: Sequence[Figure], prompts: Sequence[FreshPrompts]) -> None:
        self._engine, self._figures, self._prompts = engine, figures, prompts
        self.strata = Side(name="Strata")
        self.peer_sides: dict[str, Side] = {}  # by setting
        self.decode_lookups = [0] * len(self._decode_lookups())  # by tier, in the timed rounds
        self.prompt_traffic: dict[int, PromptTraffic] = {}  # by length, in the last round
        self._fastest: dict[Figure, dict[str, float]] = {figure: {} for figure in figures}
        self._texts: dict[Figure, list[list[int]]] = {}  # of the figures that take turns

    def run(self, peers: Sequence[Peer], repeats: int, prunes: bool) -> None:
        """With `prunes`, a setting of the peer that is far behind takes no further part in that figure."""
        self._texts.clear()
        for number in range(repeats + 1):
            display.say(f"round {number} of {repeats}" if number else "warming up")
            before = self._decode_lookups()
            for figure in self._figures:
                entrants = [(p, s) for p in peers for s in p.settings if self._takes_part(s, figure)]
                if prunes and number > (0 if figure.decode else 1):  # a first prompt also loads kernels
                    fastest, least = self._fastest[figure], _HOPELESS[number > 1]
                    entrants = [
                        (p, s) for p, s in entrants if fastest[s.name] >= least * max(fastest.values())
                    ]
                rates = self._time(figure, entrants)
                if number:
                    _record(figure, rates)
            if number:
                counts = zip(self.decode_lookups, before, self._decode_lookups(), strict=True)
                self.decode_lookups = [total + end - start for total, start, end in counts]

    @staticmethod
    def _takes_part(setting: Setting, figure: Figure) -> bool:
        return (
            setting.decodes if figure.decode else figure.prompt <= (setting.longest_prompt or figure.prompt)
        )

    def _time(self, figure: Figure, entrants: list[tuple[Peer, Setting]]) -> list[tuple[Side, float]]:
        sources = self._prompts[: None if figure.decode else 1]
        prompts = self._texts.get(figure) or [source.take(figure) for source in sources]
        strata_rate, completions = self._time_strata(figure, prompts)
        if figure.turns > 1:
            self._texts[figure] = [
                prompt + completion for prompt, completion in zip(prompts, completions, strict=True)
            ]
        continuations = [completion[:-1] for completion in completions]  # what the decode steps read
        rates, fastest = [(self.strata, strata_rate)], self._fastest[figure]
        for peer, setting in entrants:
            time.sleep(_SETTLE_S)
            if len(prompts) == 1:
                reply = peer.ask(Time(setting.name, prompts[0], continuations[0]))
            else:
                reply = peer.ask(TimeTogether(setting.name, prompts, continuations))
            rate = len(prompts) * figure.timed_tokens / reply.seconds
            fastest[setting.name] = max(rate, fastest.get(setting.name, 0))
            rates.append(
                (self.peer_sides.setdefault(setting.name, Side(name=f"llama.cpp: {setting.name}")), rate)
            )
        return rates

    def _time_strata(self, figure: Figure, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
        """Tokens per second, and the completions."""
        before = self._engine.statistics()
        time.sleep(_SETTLE_S)
        start = time.perf_counter()
        futures = [
            self._engine.submit(prompt, max_tokens=figure.decode + 1, ignore_eos=True, temperature=0)
            for prompt in prompts
        ]
        results = [future.result() for future in futures]
        seconds, tokens = time.perf_counter() - start, figure.prompt
        if any(len(result.tokens) != figure.decode + 1 for result in results):
            raise StrataError(f"a completion ended before its {figure.decode + 1} tokens")
        after = self._engine.statistics()
        if figure.decode:  # from when the last prompt has been read
            seconds = max(r.last_token_s for r in results) - max(r.first_token_s for r in results)
            # A first token that is held up on its way must not make the steps look faster than they were.
            tokens = after.decode.tokens - before.decode.tokens
            seconds = max(seconds, after.decode.seconds - before.decode.seconds)
        else:
            fetched = after.prompt.fetched_bytes - before.prompt.fetched_bytes
            self.prompt_traffic[figure.prompt] = PromptTraffic(
                after.prompt.rounds - before.prompt.rounds, fetched
            )
        return tokens / seconds, [result.tokens for result in results]

    def _decode_lookups(self) -> tuple[int, ...]:
        return msgspec.structs.astuple(self._engine.statistics().decode.lookups)
