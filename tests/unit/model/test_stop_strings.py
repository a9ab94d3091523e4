import random

import pytest

from strata.model.text.chat import ParserOptions, join_deltas
from strata.model.text.formats import PLAIN
from strata.model.text.parser import Parser


def chunks(stops, tokens):
    parser = Parser(PLAIN, ParserOptions(), stops)
    steps = [*map(parser.push, tokens), parser.finish(cut_off=True)]
    return [join_deltas(deltas)[1] for deltas in steps], parser.stop is not None


@pytest.mark.parametrize(
    ("stops", "tokens", "expected", "stopped"),
    [
        (["three four"], [b"one two", b" three", b" four", b" five"], ["one two", " ", "", "", ""], True),
        ([";"], [b"f(x", b");"], ["f(x", ")", ""], True),
        (["Guest:"], [b" Guest", b"s"], [" ", "Guests", ""], False),
        (["Guest:"], [b" Guest"], [" ", "Guest"], False),
        ([], [b"\xe2\x82", b"\xac"], ["", "€", ""], False),
        (["€"], [b"5\xe2\x82", b"\xac each"], ["5", "", ""], True),
        ([], [b"\xe6", b"'"], ["", "\ufffd'", ""], False),
        ([], [b"a\xe2\x82"], ["a", "\ufffd"], False),
        ([""], [b"a"], ["a", ""], False),
    ],
)
def test_what_is_emitted_when(stops, tokens, expected, stopped):
    assert chunks(stops, tokens) == (expected, stopped)


def test_the_text_does_not_depend_on_token_boundaries():
    def plainly(stops, text):
        for end in range(len(text) + 1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(lengths)], True
        return text, False

    choose = random.Random(0)
    for _ in range(3000):
        stops = ["".join(choose.choices("ab€", k=choose.randint(1, 5))) for _ in range(choose.randint(0, 3))]
        data = b"".join(choose.choices([b"a", b"b", "€".encode(), b"\xe2"], [5, 5, 5, 1], k=14))
        cuts = sorted(choose.choices(range(len(data)), k=choose.randint(0, 8)))
        pieces, stopped = chunks(stops, [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        assert ("".join(pieces), stopped) == plainly(stops, data.decode(errors="replace"))
