"""Times decoding with the suffix drafter and without, in turns, on real text."""

import inspect
import shlex
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from strata.pipeline import Engine, Result, StrataError
from strata.tools.bench.workload import manual_paragraphs
from strata.tools.tables import percent, print_table

_MAX_TOKENS = 160
_SETTLE_S = 0.05  # for the other engine's threads to stop spinning


@dataclass
class _Totals:
    """Of one kind of prompt."""

    tokens: int = 0  # in a round
    plain_rates: list[float] = field(default_factory=list)
    drafting_rates: list[float] = field(default_factory=list)
    offered: int = 0
    accepted: int = 0

    def line(self) -> list[str]:
        ratios = [ours / base for base, ours in zip(self.plain_rates, self.drafting_rates, strict=True)]
        return [
            str(self.tokens),
            f"{statistics.median(self.plain_rates):.1f}",
            f"{statistics.median(self.drafting_rates):.1f}",
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
            str(self.offered // len(ratios)),
            percent(self.accepted, self.offered),
        ]


def run(overrides: Mapping[str, object], repeats: int) -> None:
    base = {"model.context": 2048, "sampling.max_tokens": _MAX_TOKENS, "sampling.temperature": 0, **overrides}
    kinds = _prompts()
    totals = {kind: _Totals() for kind in kinds}
    for repeat in range(repeats):
        # Fresh engines for each round, since where an engine's memory lies can change its speed.
        with (
            Engine(overrides={**base, "speculation.drafter": "none"}) as plain,
            Engine(overrides={**base, "speculation.drafter": "suffix"}) as drafting,
        ):
            for kind, prompts in kinds.items():
                _measure(plain, drafting, prompts, repeat, totals[kind])
            title = (
                f"{plain.health().description}; {plain.machine.cpu}; window {drafting.spec.speculation_rows}"
            )
    header = ("prompts", "tokens", "plain, tok/s", "drafting, tok/s", "ratio", "drafts", "accepted")
    lines = [[kind, *total.line()] for kind, total in totals.items()]
    print_table(header, lines, f"{title}; the median of {repeats} runs")


def _measure(plain: Engine, drafting: Engine, prompts: list[str], repeat: int, totals: _Totals) -> None:
    before = drafting.statistics().drafts
    results: dict[Engine, list[Result]] = {plain: [], drafting: []}
    for turn, prompt in enumerate(prompts, start=repeat):  # each side goes first as often
        for side in (plain, drafting)[:: (-1) ** turn]:
            results[side].append(_complete(side, prompt))
        if results[plain][-1].tokens != results[drafting][-1].tokens:
            raise StrataError("the drafter changed a completion")
    totals.tokens = sum(len(result.tokens) - 1 for result in results[plain])
    for side, rates in ((plain, totals.plain_rates), (drafting, totals.drafting_rates)):
        rates.append(totals.tokens / sum(r.last_token_s - r.first_token_s for r in results[side]))
    after = drafting.statistics().drafts
    totals.offered += after.offered - before.offered
    totals.accepted += after.accepted - before.accepted


def _complete(engine: Engine, prompt: str) -> Result:
    time.sleep(_SETTLE_S)
    return engine.generate(prompt)


def _prompts() -> dict[str, list[str]]:
    """The code and the passages come with Python."""
    edits: list[tuple[Callable[..., object], str]] = [
        (textwrap.indent, "Rename the parameter `prefix` to `margin`"),
        (textwrap.shorten, "Rename the variable `w` to `wrapper`"),
        (shlex.quote, "Add type annotations"),
    ]
    passages = [paragraph for paragraph in manual_paragraphs() if 400 < len(paragraph) < 600][::15][:3]
    return {
        "code edits": [
            f"```python\n{inspect.getsource(function)}```\n\n{change} in this function. "
            "Reply with the whole function."
            for function, change in edits
        ],
        "quoting": [
            f"```text\n{text}\n```\n\nReply with the same text block, unchanged." for text in passages
        ],
        # Asked in these ways, a small model rewords much of the passage.
        "loose quoting": [
            *(f"{text}\n\nQuote the passage above, word for word." for text in passages),
            *(f"Repeat the following text exactly, and change nothing:\n\n{text}" for text in passages),
        ],
        "free prose": [
            "Write a short story about a lighthouse keeper.",
            "Explain why the sky is blue.",
            "What should someone think about before adopting a dog?",
        ],
    }
