"""Reasoning, content and tool calls come apart, however the text is cut."""

import itertools
import json
import random

import pytest

from strata.pipeline.protocols.parts import Parser, Words
from strata.pipeline.protocols.tool_calls import ToolCall, as_object
from strata.pipeline.protocols.tools import Tool, Tools

SCHEMA = {
    "$defs": {"Code": {"type": "string"}},
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "scale": {"type": "number"},
        "exact": {"type": "boolean"},
        "tags": {"type": "array"},
        "zip": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
        "level": {"enum": ["1", "2"]},
    },
}
TOOLS = Tools([Tool("f", None, SCHEMA, False)])
OSLO = '{"name": "f", "arguments": {"city": "Oslo"}}'


def call(name="f", **arguments):
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


def content(text):
    return Words("content", text)


def reasoning(text):
    return Words("reasoning", text)


def xml(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parse(pieces, thought, tools, cut_off):
    parser = Parser(thought, tools)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish(cut_off)
    joined = []
    for kind, group in itertools.groupby(parts, lambda part: getattr(part, "kind", None)):
        alike = list(group)
        joined += [Words(kind, "".join(part.text for part in alike))] if kind else alike
    return joined


def parts_of(text, thought="optional", tools=TOOLS, cut_off=False):
    whole = Parser(thought, tools).finish(cut_off, text)
    for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parse(pieces, thought, tools, cut_off) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a < b <tool <think> \n", [content(" a < b <tool <think> \n")]),
        ("<thin", [content("<thin")]),
        ("<think>\nhm <b>\n</think>\n\nYes. ", [reasoning("hm <b>"), content("Yes. ")]),
        ("<think>\n\n</think>\n\nYes", [content("Yes")]),
        (f"<think>try <tool_call>{OSLO}</think>No", [reasoning(f"try <tool_call>{OSLO}"), content("No")]),
        (
            f"<think>hm</think>\n\nOne moment.\n<tool_call>\n{OSLO}\n</tool_call>\n",
            [reasoning("hm"), content("One moment."), call(city="Oslo")],
        ),
        (
            f"<tool_call>\n{OSLO}\n</tool_call>\n" * 2 + "Done.",
            [*[call(city="Oslo")] * 2, content("\nDone.")],
        ),
        (f'<|tool_call|>[{OSLO}, {{"name": "g"}}]', [call(city="Oslo"), call("g")]),
        ('<tool_call>[{"arguments": {"city": "Tromsø"}, "name": "f"}]', [call(city="Tromsø")]),
        ('<tool_call>{"name": "f", "arguments": "{\\"days\\": 2}"}', [call(days=2)]),
        ('<tool_call>{"name": "f", "arguments": {"city": "</tool_call>\n"}}', [call(city="</tool_call>\n")]),
        (f"Write <tool_call> so: <tool_call>{OSLO}", [content("Write <tool_call> so:"), call(city="Oslo")]),
        (f"{xml(city='Oslo')}\n{xml()}", [call(city="Oslo"), call()]),
        (xml(city=" a\n</parameter> b\n"), [call(city=" a\n</parameter> b\n")]),
    ],
)
def test_parts(text, expected):
    assert parts_of(text) == expected


def test_xml_parameters_are_typed_by_the_schema():
    text = xml(city=2, days=2, scale=2, exact=True, tags='["a"]', zip=150, level=1, unknown=3)
    expected = call(city="2", days=2, scale=2, exact=True, tags=["a"], zip="150", level="1", unknown=3)
    assert parts_of(text) == [expected]
    assert parts_of(xml(city='"q"', days="two", zip=None)) == [call(city='"q"', days="two", zip=None)]


@pytest.mark.parametrize(
    "text",
    [
        'So: <tool_call>{"name": "f", "arguments": {oops}}</tool_call>',
        '<tool_call>{"city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}',
        '<tool_call>{"name": "f", "arguments": {"days": NaN}}',
        '<tool_call>{"name": "f", "arguments": {"city": "\\ud83d"}}',
        "<tool_call><function=f><parameter=city>Oslo",
        "<|tool_call|>[]",
    ],
)
def test_a_malformed_call_stays_text(text):
    assert parts_of(text) == [content(text)]


def test_deep_nesting_stays_text():
    text = '<tool_call>{"name": "f", "arguments": {"tags": ' + "[" * 5000 + "]" * 5000 + "}}"
    assert Parser("off", TOOLS).finish(False, text) == [content(text)]


def test_the_request_decides_what_is_a_marker():
    assert parts_of("hm</think>Yes", "open") == [reasoning("hm"), content("Yes")]
    text = f"<think>hm</think><tool_call>{OSLO}"
    assert parts_of(text, "off", Tools()) == [content(text)]
    assert parts_of(xml(days=1) + xml(days=2), tools=Tools(TOOLS.offered, parallel=False)) == [call(days=1)]


@pytest.mark.parametrize(
    "text", [f"<tool_call>\n{OSLO}\n</tool_call>", f"<|tool_call|>[{OSLO}]", xml(city="Oslo")]
)
def test_a_call_that_is_cut_off_shows_no_markup_and_invents_nothing(text):
    forced = Tools(TOOLS.offered, required=True)
    for end in range(len(text)):
        for part in Parser("off", forced).finish(True, text[:end]):
            assert part.name == "f" and as_object(part.arguments) in ({}, {"city": "Oslo"})


def test_any_mix_of_markers_gives_the_same_parts_for_any_chunking():
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", OSLO, *"<[]{a \n"]
    words += ["<function=f>", "</function>", "<parameter=days>", "</parameter>"]
    choose = random.Random(0)
    for _ in range(3000):
        text = "".join(choose.choices(words, k=choose.randint(1, 9)))
        cuts = sorted(choose.choices(range(len(text)), k=choose.randint(1, 12)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        thought, cut_off = choose.choice(["off", "optional", "open"]), choose.random() < 0.3
        assert parse(pieces, thought, TOOLS, cut_off) == Parser(thought, TOOLS).finish(cut_off, text), text
