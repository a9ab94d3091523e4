"""Each format's grammar takes what its models write, and nothing that breaks the request."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from chat_formats import BY_NAME, byte_tokenizer, parsed, written

from strata.model.text.chat import Tool
from strata.model.text.grammar import Constraint, check_schema
from strata.model.text.matcher import GrammarCompiler
from strata.shm.errors import InputError

TEXT = {"type": "string"}
NODE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 1}, "n": TEXT},
    "required": ["kids", "n"],
}


def holding(value, **root):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], **root}


def kind(name, **more):
    return {"type": "object", "properties": {"k": {"const": name}, **more}, "required": ["k"]}


# The forms that pydantic and zod emit: a schema, arguments that fit it, and arguments that do not.
CASES = {
    "nullable": (holding({"anyOf": [TEXT, {"type": "null"}]}), {"v": "x"}, {}),
    "union": (holding({"type": ["boolean", "integer"], "minimum": 1}), {"v": 2}, {"v": 0}),
    "reference": (
        holding({"$ref": "#/$defs/C"}, **{"$defs": {"C": {"enum": ["red"]}}}),
        {"v": "red"},
        {"v": "re"},
    ),
    "root reference": (
        {"$ref": "#/$defs/Node", "$defs": {"Node": NODE}},
        {"kids": [{"kids": [], "n": "a"}], "n": "1"},
        {},
    ),
    "root allOf": ({"allOf": [holding(TEXT), {"properties": {"w": TEXT}}]}, {"v": "12345"}, {"w": "a"}),
    "root anyOf": ({"anyOf": [kind("a", x=TEXT), kind("b")]}, {"k": "a", "x": "1"}, {"k": "c"}),
    "pointer": (
        {"properties": {"a": holding(TEXT), "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}},
        {"b": [{"v": "1"}]},
        {"b": [{}]},
    ),
    "discriminated": (
        holding({"oneOf": [{"$ref": "#/$defs/A"}, kind("b")]}, **{"$defs": {"A": kind("a")}}),
        {"v": {"k": "b"}},
        {"v": {"k": "c"}},
    ),
    "length": (holding(TEXT | {"minLength": 2, "maxLength": 80}), {"v": "a<" * 40}, {"v": "a" * 81}),
    "long": (holding(TEXT | {"maxLength": 10_000}), {"v": "a" * 300}, {}),
    "pattern": (holding(TEXT | {"pattern": r"^\d{5}$|^x/"}), {"v": "x/y"}, {"v": "123456"}),
    "date": (holding(TEXT | {"format": "date-time"}), {"v": "2026-01-02T03:04:05Z"}, {"v": "2026-13-02"}),
    "email": (holding(TEXT | {"format": "email", "pattern": r"\.com$"}), {"v": "a@b.com"}, {"v": "a@b.org"}),
    "own format": (holding(TEXT | {"format": "path"}), {"v": "/a"}, {}),
    "record": (
        holding({"type": "object", "propertyNames": TEXT, "additionalProperties": {"type": "integer"}}),
        {"v": {"a": 1}},
        {"v": {"a": True}},
    ),
    "keys": (holding({"type": "object", "propertyNames": {"enum": ["a"]}}), {"v": {"a": 1}}, {"v": {"b": 1}}),
    "tuple": (
        holding({"type": "array", "prefixItems": [TEXT, {"type": "integer"}], "minItems": 2, "maxItems": 2}),
        {"v": ["a", 1]},
        {"v": ["a", 1, 2]},
    ),
    "open root": ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": True}),
    "optional item": (
        holding({"type": "array", "items": {"anyOf": [{"not": {}}, TEXT]}}),
        {"v": ["a"]},
        {"v": [1]},
    ),
    "anything": (holding({}), {"v": 3}, {}),
    "no parameters": (None, {}, {"v": 1}),
}
every_format = pytest.mark.parametrize("name", BY_NAME)


@functools.cache
def compiler_of(name):
    tokenizer = byte_tokenizer(" ".join(BY_NAME[name].signature))
    assert tokenizer.format.name == name
    return tokenizer, GrammarCompiler(tokenizer, 8 << 20)


def matcher_of(name, reasoning="optional", **constraint):
    grammar = BY_NAME[name].grammar(Constraint(**constraint), reasoning)
    return compiler_of(name)[1].compile(grammar).result()


def takes(name, matcher, text):
    tokenizer, matcher = compiler_of(name)[0], matcher.deep_copy()
    return matcher.consume_tokens(tokenizer.encode_answer(text)) and matcher.is_accepting()


@every_format
@pytest.mark.parametrize("case", CASES)
def test_a_strict_tool_is_enforced(name, case):
    schema, fitting, unfitting = CASES[case]
    matcher = matcher_of(name, tools=[Tool("f", schema=schema, strict=True)])
    text = written(name, "hm", "So.", [("f", fitting)])
    assert takes(name, matcher, text)
    assert parsed(name, [text.encode()], {"f": schema}, enforced=True) == ("hm", "So.", [("f", fitting)])
    assert not takes(name, matcher, written(name, calls=[("f", unfitting)]))


@every_format
def test_the_choice_of_tools_is_enforced(name):
    tools, call = [Tool("f"), Tool("f2")], ("f2", {})
    answers = {
        "prose": written(name, "hm", "Hello <b>."),
        "call": written(name, "hm", calls=[call]),
        "calls": written(name, calls=[call, ("f", {})]),
        "unknown": written(name, calls=[("g", {})]),
        "json": written(name, "hm", "[1]"),
    }

    def taken(**constraint):
        matcher = matcher_of(name, **constraint)
        return {key for key, text in answers.items() if takes(name, matcher, text)}

    calls = {"call"} if name == "harmony" else {"call", "calls"}
    assert taken() == {"prose", "json"}
    assert taken(tools=tools) == {"prose", "json"} | calls
    assert taken(tools=tools, must_call=True) == calls
    assert taken(tools=tools, must_call=True, parallel_calls=False) == {"call"}
    assert taken(tools=tools, schema={"type": "array"}) == {"json"} | calls


@every_format
def test_whatever_a_grammar_allows_parses_to_valid_calls(name):
    short = TEXT | {"maxLength": 5}
    properties = {"a": short, "b": {"enum": ["1", 2]}, "c": {"type": "array", "items": short, "maxItems": 2}}
    properties |= {"d": {"type": ["boolean", "null"]}, "e": holding(short, additionalProperties=False)}
    schema = {"type": "object", "properties": properties, "required": ["b"], "additionalProperties": False}
    tokenizer, choose = compiler_of(name)[0], random.Random(0)
    tools, reasoning = [Tool("f", schema=schema, strict=True)], "optional" if name == "harmony" else "off"
    start = matcher_of(name, reasoning, tools=tools, must_call=True, parallel_calls=False)
    opening = tokenizer.encode_answer(" to=" if name == "harmony" else "")
    for _ in range(15):
        matcher, tokens = start.deep_copy(), opening.copy()
        matcher.consume_tokens(tokens)
        while not matcher.is_stopped():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            tokens.append(int(choose.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(tokens[-1])
        data = list(map(tokenizer.answer_bytes, tokens))
        _, content, ((tool, arguments),) = parsed(
            name, data, {"f": schema}, reasoning=reasoning, enforced=True
        )
        assert (content, tool) == ("", "f")
        jsonschema.validate(arguments, schema)


@every_format
@pytest.mark.parametrize(
    "value",
    [
        {"type": "array", "uniqueItems": True},
        TEXT | {"pattern": "^(?=a).*$"},
        {"type": "object", "not": {"required": ["a"]}},
        {"$ref": "#/$defs/absent"},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(name, value):
    matcher_of(name, tools=[Tool("f", schema=holding(value))], must_call=True)
    matcher_of(name, schema=holding(value), strict_schema=False)
    with pytest.raises(InputError, match="cannot be enforced"):
        matcher_of(name, tools=[Tool("f", schema=holding(value), strict=True)])
    with pytest.raises(InputError, match="cannot be enforced"):
        check_schema(holding(value))


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case[0]])
def test_a_schema_for_the_content_is_enforced(case):
    schema, fitting, unfitting = CASES[case]
    matcher = matcher_of("qwen-json", "off", schema=schema)
    assert takes("qwen-json", matcher, json.dumps(fitting))
    assert not takes("qwen-json", matcher, json.dumps(unfitting))
