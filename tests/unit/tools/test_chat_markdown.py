"""What an emulated terminal shows of an answer that arrives in pieces."""

import io
import random

import pyte
import pytest
from rich.console import Console

from strata.tools.chat import markdown

ANSWER = """\
# Title

A **bold** List<T>, [red]no markup[/red],
and a second line.\x1b[2J

1. one

2. two

```python
x = 1

y = 2
```

| a | b |
|---|---|
| 1 | 2 |

```
""" + "".join(f"line {number}\n" for number in range(14))


def shown(pieces):
    """The lines of a small terminal, with those that have scrolled away."""
    output = io.StringIO()
    view = markdown.AnswerView(Console(file=output, force_terminal=True, width=60, height=10, _environ={}))
    view.reasoning("Let me **think**")
    for piece in pieces:
        view.content(piece)
    view.close()
    screen = pyte.HistoryScreen(60, 10, history=500)
    pyte.Stream(screen).feed(output.getvalue().replace("\n", "\r\n"))
    above = ["".join(line[column].data for column in range(60)) for line in screen.history.top]
    return "\n".join(line.rstrip() for line in (*above, *screen.display)).strip(), output.getvalue()


def test_markdown_is_rendered_and_text_stays_text():
    text, raw = shown([ANSWER])
    assert "A bold List<T>, [red]no markup[/red],\nand a second line.[2J" in text
    assert "```" not in text and "|" not in text and "# Title" not in text
    assert raw.startswith("\x1b[2mLet me **think**") and "\x1b[1mbold" in raw and "\x1b[2J" not in raw


@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_do_not_change_what_stays_on_the_screen(monkeypatch, seed):
    monkeypatch.setattr(markdown, "_REFRESH_S", 0)
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", 1e9)
    cuts = sorted(random.Random(seed).sample(range(len(ANSWER)), 70))
    pieces = [ANSWER[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert shown(pieces)[0] == shown([ANSWER])[0]
