"""Times decoding with the suffix drafter and without, in turns, on real text."""

import inspect
import shlex
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping

from strata.pipeline import Engine, Result, StrataError
from strata.tools.bench.workload import manual_paragraphs
from strata.tools.tables import percent, print_table

_MAX_TOKENS = 160
_SETTLE_S = 0.05  # for the other engine's threads to stop spinning


def run(overrides: Mapping[str, object], repeats: int) -> None:
    base = {"model.context": 2048, "sampling.max_tokens": _MAX_TOKENS, **overrides}
    with (
        Engine(overrides={**base, "speculation.drafter": "none"}) as plain,
        Engine(overrides={**base, "speculation.drafter": "suffix"}) as drafting,
    ):
        lines = [[kind, *_measure(plain, drafting, prompts, repeats)] for kind, prompts in _prompts().items()]
        title = f"{plain.health().description}; {plain.machine.cpu}; window {drafting.spec.window}"
    header = ("prompts", "tokens", "plain, tok/s", "drafting, tok/s", "ratio", "drafts", "accepted")
    print_table(header, lines, f"{title}; the median of {repeats} runs")


def _measure(plain: Engine, drafting: Engine, prompts: list[str], repeats: int) -> list[str]:
    before = drafting.statistics().drafts
    rates = []
    for repeat in range(repeats):
        pairs = []
        for turn, prompt in enumerate(prompts, start=repeat):  # each side goes first as often
            results = {side: _answer(side, prompt) for side in (plain, drafting)[:: (-1) ** turn]}
            pairs.append((results[plain], results[drafting]))
        if any(first.tokens != second.tokens for first, second in pairs):
            raise StrataError("the drafter changed an answer")
        tokens = sum(len(first.tokens) - 1 for first, _ in pairs)
        rates.append(
            [
                tokens / sum(r.last_token_s - r.first_token_s for r in side)
                for side in zip(*pairs, strict=True)
            ]
        )
    after = drafting.statistics().drafts
    offered = after.offered - before.offered
    return [
        str(tokens),
        *(f"{statistics.median(side):.1f}" for side in zip(*rates, strict=True)),
        f"{statistics.median(with_drafts / without for without, with_drafts in rates):.2f}x",
        str(offered // repeats),
        percent(after.accepted - before.accepted, offered),
    ]


def _answer(engine: Engine, prompt: str) -> Result:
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
            f"Repeat the following text exactly, and change nothing:\n\n{passage}" for passage in passages
        ],
        # Asked like this, a small model rewords much of the passage.
        "loose quoting": [f"{passage}\n\nQuote the passage above, word for word." for passage in passages],
        "free prose": [
            "Write a short story about a lighthouse keeper.",
            "Explain why the sky is blue.",
            "What should someone think about before adopting a dog?",
        ],
    }
