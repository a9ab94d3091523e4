"""A text that is rendered as it grows ends up as it would have been rendered whole."""

import random

import pytest

from strata.pipeline.server.page.markdown import render

BLOCKS = [
    "Plain *text*\non two lines",
    "1. one\n\n2. two\n\n   more",
    "- a\n  - b",
    "```py\nx = 1\n\n# y\n```",
    "| a | b |\n|---|---|\n| 1 | 2 |",
    "# Title",
    "> quoted",
    "<script>alert(1)</script>",
]


@pytest.mark.parametrize("seed", range(20))
def test_settled_blocks_never_change(seed):
    chance = random.Random(seed)
    text = "\n\n".join(chance.sample(BLOCKS, 5))
    html, lines = "", 0
    for end in sorted({*chance.sample(range(len(text)), 20), len(text)}):
        rendered = render("\n".join(text[:end].split("\n")[lines:]))
        html, lines = html + rendered.settled, lines + rendered.settled_lines
    whole = render(text)
    assert lines > 0
    assert html + rendered.last == whole.settled + whole.last
    assert "<script" not in html + rendered.last
