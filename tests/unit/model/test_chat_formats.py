"""Reasoning, content and tool calls come apart, however the text is chunked and whichever tag is missing."""

import random
import re

import pytest
from chat_formats import BY_NAME, DSML, parsed, parser_for, written

from strata.model.text.chat import join_deltas
from strata.model.text.scanner import Scanner

SCHEMAS = {
    "f": {
        "$defs": {"Code": {"type": "string"}},
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "scale": {"type": "number"},
            "exact": {"type": "boolean"},
            "tags": {"type": "array"},
            "zip": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
            "level": {"enum": ["1", "2"]},
            "either": {"type": ["string", "object", "number"]},
        },
    },
    "f_2": {"properties": {"cmd": {"type": "string"}}},
}
OSLO_JSON, OSLO = '{"name": "f", "arguments": {"city": "Oslo"}}', ("f", {"city": "Oslo"})
every_format = pytest.mark.parametrize("name", BY_NAME)


def parts_of(name, text, schemas=SCHEMAS, **options):
    data = text.encode()
    whole = parsed(name, [data], schemas, **options)
    assert parsed(name, [bytes([byte]) for byte in data], schemas, **options) == whole
    return whole


def xml(tool="f", **arguments):
    return written("qwen-xml", calls=[(tool, arguments)])


def chunked(text, choose):
    data = text.encode()
    cuts = sorted(choose.choices(range(len(data) + 1), k=choose.randint(0, 30)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def random_answer(choose):
    def words():
        pieces = ["a", "é", " ", "\n", "<b>", "<", '"', "\\", "{", "}", "中", ": ", ", ", "1", "</"]
        return "x" + "".join(choose.choices(pieces, k=choose.randint(0, 8))) + "y"

    def call():
        values = {"city": words() + "\n" * choose.randint(0, 1), "days": 3, "exact": False, "zip": "150"}
        values |= {"tags": [words(), {"k": [1.5, None]}], "scale": -2e-3}
        chosen = dict(choose.sample(sorted(values.items()), choose.randint(0, 4)))
        return choose.choice([("f", chosen), ("f_2", {"cmd": words()})])

    calls = [call() for _ in range(choose.randint(0, 3))]
    return choose.choice(["", words()]), choose.choice(["", words()]), calls


@every_format
def test_any_chunking_gives_what_was_written(name):
    choose = random.Random(0)
    for _ in range(150):
        answer = random_answer(choose)
        text = written(name, *answer)
        assert parsed(name, chunked(text, choose), SCHEMAS) == answer, text


# The tags that a model may drop, and the answer still mean the same.
DROPPED = {
    "qwen-json": r"</?tool_call>|\}(?=\n</tool_call>)",
    "qwen-xml": r"</?tool_call>|</function>|</parameter>\n",
    "granite": r"\]$",
    "glm": r"</tool_call>|</?arg_value>|</arg_key>",
    "minimax": r"</?minimax:tool_call>|</invoke>|</parameter>",
    "deepseek": f"</?{DSML}function_calls>|</{DSML}invoke>|</{DSML}parameter>",
    "gemma": r"<\|tool_call>|<tool_call\|>|(?<=<\|tool_call>)call:|\}(?=<tool_call\|>)",
    "kimi": r"<\|tool_calls_section_\w+\|>|<\|tool_call_(end|argument_begin)\|>",
    "deepseek-v3.1": r"<.tool.(calls.begin|calls?.end|sep).>",
    "deepseek-v3": r"<.tool.(calls.begin|calls?.end).>|```(json\n)?",
    "harmony": r"<\|end\|>|<\|start\|>assistant| <\|constrain\|>json",
}


@every_format
def test_a_dropped_tag_changes_nothing(name):
    choose = random.Random(1)
    for _ in range(60):
        reasoning, content, calls = answer = random_answer(choose)
        calls[:] = [
            (tool, arguments | {"city": "Oslo"} if "city" in arguments else arguments)
            for tool, arguments in calls
        ]
        text = written(name, *answer)
        tags = DROPPED[name] + r"|</think>|<channel\|>" * (bool(calls) and not content)
        for tag in re.finditer(tags, text) if calls else ():
            damaged = text[: tag.start()] + text[tag.end() :]
            assert parsed(name, chunked(damaged, choose), SCHEMAS) == (reasoning, content, calls), damaged


@every_format
def test_any_mix_of_markers_parses_alike_in_any_chunks(name):
    sample = written(name, "hm", "So.", [("f", {"city": "Oslo", "tags": [1]}), ("f_2", {})])
    words = [*re.findall(r"<[^<>]*>|[^<]+|<", sample), *'<[]{}"\\ \na', "\\ud83d", OSLO_JSON]
    choose = random.Random(2)
    for _ in range(400):
        text = "".join(choose.choices(words, k=choose.randint(1, 14)))
        options = {"reasoning": choose.choice(["off", "optional", "open"]), "cut_off": choose.random() < 0.3}
        whole = parsed(name, [text.encode()], SCHEMAS, **options)
        assert parsed(name, chunked(text, choose), SCHEMAS, **options) == whole, (text, options)


@every_format
def test_arguments_are_streamed_as_they_are_written(name):
    lines = [f"line {n}\n" for n in range(5)]
    text = written(name, calls=[("f", {"city": "".join(lines)})])
    parser = parser_for(name, SCHEMAS)
    (call,) = join_deltas(parser.push(text[: text.index("line 4")].encode()))[2]
    assert call.name == "f" and call.arguments.startswith('{"city": "line 0\\nline 1\\nline 2\\nline 3')


@every_format
def test_a_call_that_is_cut_off_shows_no_markup_and_invents_nothing(name):
    arguments = {"city": "Oslo", "days": 12}
    text = written(name, calls=[("f", arguments)])
    for end in range(len(text)):
        reasoning, content, calls = parsed(name, [text[:end].encode()], SCHEMAS, cut_off=True)
        assert not reasoning and not content, text[:end]
        assert all(tool == "f" and (isinstance(given, str) or given == arguments) for tool, given in calls)


@every_format
def test_stop_strings_count_in_the_content_alone(name):
    text = written(name, "a STOP b", "c STOP d")
    assert parts_of(name, "\n" + text, stops=["STOP"]) == ("a STOP b", "c ", [])
    calls = [("f", {"city": "STOP"})]
    assert parts_of(name, written(name, "", "ST", calls), stops=["STOP"]) == ("", "ST", calls)


@every_format
def test_only_the_first_call_counts_unless_several_may(name):
    text = written(name, calls=[OSLO, ("f", {"days": 2})])
    assert parts_of(name, text, parallel_calls=False) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a < b <tool <think> \n", ("", " a < b <tool <think> \n", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>\nhm <b>\n</think>\n\nYes. ", ("hm <b>", "Yes. ", [])),
        ("<think>\n\n</think>\n\nYes", ("", "Yes", [])),
        (f"<tool_call>\n{OSLO_JSON}\n</tool_call>\n" * 2 + "Done.", ("", "Done.", [OSLO] * 2)),
        (
            '<tool_call>[{"arguments": {"city": "Tromsø"}, "name": "f"}]',
            ("", "", [("f", {"city": "Tromsø"})]),
        ),
        ('<tool_call>{"name": "f", "arguments": "{\\"days\\": 2}"}', ("", "", [("f", {"days": 2})])),
        ('<tool_call>{"name": "g"}', ("", "", [("g", {})])),
        (f"Write <tool_call> so: <tool_call>{OSLO_JSON}", ("", "Write <tool_call> so:", [OSLO])),
        (f"Let me.\n{xml(city='Oslo').removeprefix('<tool_call>')}", ("", "Let me.", [OSLO])),
        # Markup too many, or of the other format.
        (f"<tool_call>\n{OSLO_JSON}}}\n</tool_call>", ("", "", [OSLO])),
        (f"<tool_call>\n{{{OSLO_JSON}}}\n</tool_call>", ("", "", [OSLO])),
        (f"<tool_call>\n```json\n{OSLO_JSON}\n```\n</tool_call>", ("", "", [OSLO])),
        (f"<tool_call>{OSLO_JSON}\n`f` runs now.", ("", "`f` runs now.", [OSLO])),
        (f"<tool_call>\n{xml(city='Oslo')}\n</tool_call>", ("", "", [OSLO])),
        ('<tool_call>\n<function=f>\n{"city": "Oslo"}\n</function>\n</tool_call>', ("", "", [OSLO])),
        # A call in the reasoning counts only if the answer ends with it.
        (f"<think>Look first.\n{xml(city='Oslo')}", ("Look first.", "", [OSLO])),
        (f"<think>So.{xml(city='Oslo')}\n</think>\n\n", ("So.", "", [OSLO])),
        (f"<think>Not {xml()} but {xml(city='Oslo')}", (f"Not {xml()} but", "", [OSLO])),
        (f"<think>try <tool_call>{OSLO_JSON}</think>No", (f"try <tool_call>{OSLO_JSON}", "No", [])),
        (f"<think>{xml()} or not</think>{xml(city='Oslo')}", (f"{xml()} or not", "", [OSLO])),
    ],
)
@pytest.mark.parametrize("name", ["qwen-json", "qwen-xml"])
def test_what_qwen_writes(name, text, expected):
    assert parts_of(name, text) == expected


@pytest.mark.parametrize(
    "value",
    [
        " a\n</parameter> b\n",
        "    indented\n",
        'grep "<function=" <tool_call> </tool_call> x',
        "</function>\n</tool_call>\nmore",
        "<parameter=city> and <parameter=unknown>",
        f"A call looks like this:\n{xml(days=1)}\nor this:\n{xml('f_2', cmd='ls')}",
        "",
    ],
)
def test_a_value_may_hold_any_tag(value):
    assert parts_of("qwen-xml", xml(city=value, days=1) + xml())[2] == [
        ("f", {"city": value, "days": 1}),
        ("f", {}),
    ]


def test_tagged_parameters_are_typed_by_the_schema():
    def typed(schema=SCHEMAS["f"], **texts):
        return parts_of("qwen-xml", xml(**texts), {"f": schema})[2][0][1]

    expected = {"city": "2", "days": 2, "scale": 2, "exact": True, "zip": "150", "level": "1", "unknown": 3}
    assert typed(city="2", days="2", scale="2", exact="True", zip="150", level="1", unknown="3") == expected
    assert typed(city='"q"', days="two", zip="None") == {"city": '"q"', "days": "two", "zip": None}
    assert typed(tags="['a', {'b': True}]", either='{"a": 1}') == {
        "tags": ["a", {"b": True}],
        "either": {"a": 1},
    }
    for text in ("{not JSON", "2 dollars", "true", "NaN"):
        assert typed(either=text) == {"either": text}
    address = {"properties": {"zip": {"allOf": [{"type": "string"}]}}}
    for root in ({"$ref": "#/$defs/A"}, {"allOf": [{"$ref": "#/$defs/A"}, {}]}, {"anyOf": [address]}):
        assert typed(root | {"$defs": {"A": address}}, zip="12345") == {"zip": "12345"}
    assert typed({"additionalProperties": {"type": "string"}}, any="1") == {"any": "1"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"city": "</tool_call>\n"}', {"city": "</tool_call>\n"}),
        ('{"city": "say "hi" twice", "days": 1,}', {"city": 'say "hi" twice', "days": 1}),
        ("{'city': 'it\\'s', 'exact': True}", {"city": "it's", "exact": True}),
        ('{"city": "\\d+ \\u00e9 \\ud83d\\ude00 \\ud83d"}', {"city": "\\d+ é 😀 \ufffd"}),
        ('{"city": "a" "days": NaN}', {"city": "a", "days": "NaN"}),
    ],
)
def test_slips_in_json_are_repaired(arguments, expected):
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}, "id": 1}}</tool_call>'
    assert parts_of("qwen-json", text) == ("", "", [("f", expected)])


@pytest.mark.parametrize("arguments", ['{"city": "rm -rf /tm', '{"tags": ' + "[" * 5000])
def test_json_beyond_repair_is_never_closed(arguments):
    ((_, given),) = parts_of("qwen-json", '<tool_call>{"name": "f", "arguments": ' + arguments)[2]
    assert isinstance(given, str) and arguments.startswith(given)


def test_a_call_may_lack_the_name_of_the_only_tool():
    text = '<tool_call>[{"arguments": {"city": "Oslo"}}]'
    assert parts_of("granite", text, {"f": SCHEMAS["f"]}) == ("", "", [OSLO])
    assert parts_of("granite", text) == ("", text, [])


@pytest.mark.parametrize("name", ["qwen-json", "kimi", "deepseek-v3", "deepseek-v3.1", "harmony", "gemma"])
def test_the_rest_of_a_broken_call_is_no_content_and_the_next_call_is_whole(name):
    text = written(name, calls=[("f", {"days": 12345}), OSLO]).replace("12345", '"print(d["k"])"')
    _, content, ((_, given), second) = parts_of(name, text)
    assert (content, second) == ("", OSLO) and isinstance(given, str)


@pytest.mark.parametrize(
    "text",
    [
        'So: <tool_call>{"name": "f", "arguments": {oops}}</tool_call>',
        '<tool_call>{"city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}',
        "<tool_call>[]",
        f"Send {OSLO_JSON} to it.",
        xml("unknown").removeprefix("<tool_call>"),
        "The tag <function=f> opens a call.",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert parts_of("qwen-xml", text) == ("", text, [])


def test_a_model_that_loops_over_false_starts_costs_linear_time(monkeypatch):
    steps, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda self, length: steps.append(length) or take(self, length))
    text = '<tool_call>{"a":"' * 3000
    assert parsed("qwen-json", [text.encode()], SCHEMAS) == ("", text, [])
    assert sum(steps) < 12 * len(text)


def test_the_request_decides_what_is_a_marker():
    assert parts_of("qwen-json", "hm</think>Yes", reasoning="open") == ("hm", "Yes", [])
    text = f"<think>hm</think><tool_call>{OSLO_JSON}"
    assert parts_of("qwen-json", text, {}, reasoning="off") == ("", text, [])
    assert parts_of("granite", "<|tool_call|>Hello", {}) == ("", "Hello", [])


@pytest.mark.parametrize(
    ("text", "enforced", "expected"),
    [
        ("<think>hm", False, "</think>"),
        ("<think>hm</think>", False, ""),
        (f"<think>hm{xml()}", False, ""),
        (f"<think>hm{xml()} or", False, "</think>"),
        (f"<think>hm{xml()}", True, "</think><tool_call>"),
        (f"<think>hm{xml()}</think>\n", True, "<tool_call>"),
    ],
)
def test_what_replaces_an_end_token(text, enforced, expected):
    parser = parser_for("qwen-xml", SCHEMAS, enforced=enforced)
    parser.push(text.encode())
    assert parser.continuation() == expected


THINK = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("harmony", "No header.", ("", "No header.", [])),
        ("harmony", ' to=functions.f<|channel|>analysis<|message|>{"city": "Oslo"}', ("", "", [OSLO])),
        (
            "harmony",
            THINK + " to=functions.f_2<|channel|>commentary json<|message|>{}",
            ("hm", "", [("f_2", {})]),
        ),
        ("harmony", THINK + "<|channel|>commentary to=python<|message|>print(1)", ("hm", "", [])),
        (
            "harmony",
            THINK + "<|channel|>commentary to=assistant<|channel|>final<|message|>Hi",
            ("hm", "Hi", []),
        ),
        ("gemma", "<|channel>thought<channel|>Hi", ("", "Hi", [])),
        ("gemma", "<|channel><|channel>thought\n<channel|>Hi<channel|>", ("", "Hi", [])),
        ("gemma", "Hi<|channel>thought\nmore<channel|><channel|>", ("more", "Hi", [])),
        ("gemma", "I recall: f{x}", ("", "I recall: f{x}", [])),
        (
            "gemma",
            '<|tool_call>call:f{<|"|>a:b<|"|>:1.5e10,\'c-d\':[],"e":{}}<tool_call|>',
            ("", "", [("f", {"a:b": 1.5e10, "c-d": [], "e": {}})]),
        ),
        (
            "glm",
            "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
            ("", "", [OSLO]),
        ),
        ("glm", "Use <tool_call> tags\nhere.", ("", "Use <tool_call> tags\nhere.", [])),
        ("minimax", "<invoke name=f>\n<parameter name='city'>Oslo</parameter></invoke>", ("", "", [OSLO])),
    ],
)
def test_what_other_families_write(name, text, expected):
    assert parts_of(name, text) == expected
