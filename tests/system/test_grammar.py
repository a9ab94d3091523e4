"""Grammars, on a model with random weights: it would never write JSON unless it had to."""

import json

import jsonschema
import pytest
from running import settings
from serving import CHAT, MESSAGES, user
from tiny_models import CHAT_TEMPLATE, END_OF_TEXT, FEW_EXPERTS, TURN_END, rewrite

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Engine, InputError
from strata.pipeline.protocols import anthropic, openai

THOUGHT_END, CALL_LIST = 296, 297  # padding in the tiny vocabulary; the two ids after them stay so
SMALL = {"type": "integer", "minimum": -9, "maximum": 99}
COUNT = {
    "type": "object",
    "properties": {"count": SMALL},
    "required": ["count"],
    "additionalProperties": False,
}
TRIP = {
    "$defs": {"Count": COUNT},
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 6},
        "unit": {"enum": ["1", "e\u0301", "<|im_end|>"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Count"}, "maxItems": 2},
        "days": {"anyOf": [SMALL, {"type": "null"}]},
        "exact": {"type": "boolean"},
    },
    "required": ["city", "unit", "stops"],
    "additionalProperties": False,
}
SCHEMAS = {"trip": TRIP, "count": COUNT}
MARKERS = {"list": "<|tool_call|>", "json": "<tool_call>", "xml": "<tool_call><function="}


def token_of(letter):
    return 3 + ord(letter) - ord("!")


def tools(**extra):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **extra}}
        for name, schema in SCHEMAS.items()
    ]


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


@pytest.fixture(scope="module")
def start(tiny_gguf, tmp_path_factory):
    def start(call_format, **overrides):
        source = tiny_gguf("qwen3moe", **FEW_EXPERTS)
        tokens, types = (
            GgufFile(source).metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")
        )
        tokens[THOUGHT_END], tokens[CALL_LIST] = "</think>", "<|tool_call|>"
        types[THOUGHT_END] = types[CALL_LIST] = 3
        template = f"{{# {MARKERS[call_format]} #}}{CHAT_TEMPLATE}{{{{ '<think>\\n' }}}}"
        metadata = {
            "tokenizer.ggml.tokens": tokens[:-1],  # so the model has an id that the tokenizer lacks
            "tokenizer.ggml.token_type": types[:-1],
            "tokenizer.chat_template": template,
        }
        model = rewrite(source, tmp_path_factory.mktemp("grammar") / "model.gguf", metadata)
        return Engine(overrides=settings(model, model__context=1024, **overrides))

    return start


@pytest.fixture(scope="module")
def engine(start):
    with start("json", speculation__min_p=0) as engine:
        yield engine


def ask(engine, seeds=range(6), logit_bias=None, **body):
    """A choice for each seed."""
    base = {"messages": user("Go."), "enable_thinking": False, "temperature": 1, "max_tokens": 400}
    base["logit_bias"] = {str(token): amount for token, amount in (logit_bias or {}).items()}
    requests = [openai.parse(CHAT, base | {"seed": seed} | body) for seed in seeds]
    futures = [request.call.submit(engine) for request in requests]
    return [
        request.reply(future.result(), id="1", created=0, model="m")["choices"][0]
        for request, future in zip(requests, futures, strict=True)
    ]


def valid_calls(choice):
    assert choice["finish_reason"] == "tool_calls"
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    for function in functions:
        jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])
    return [function["name"] for function in functions]


def test_answers_fit_the_schema(engine):
    choices = ask(engine, **fitting(TRIP))
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), TRIP)
    assert len({choice["message"]["content"] for choice in choices}) == len(choices)


def test_json_mode_gives_an_object(engine):
    closers = {token_of(letter): 6 for letter in '"}]'}  # or it would ramble in a string
    for choice in ask(engine, response_format={"type": "json_object"}, logit_bias=closers):
        assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize("thinking", [True, False])
def test_with_thinking_only_the_answer_is_constrained(engine, thinking):
    choices = ask(engine, enable_thinking=thinking, logit_bias={THOUGHT_END: 4}, **fitting(COUNT))
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), COUNT)
    assert any("reasoning_content" in choice["message"] for choice in choices) == thinking


@pytest.mark.parametrize("output_config", [None, {"format": {"type": "json_schema", "schema": COUNT}}])
def test_a_thought_ends_at_its_budget(engine, output_config):
    body = {"messages": user("Go."), "max_tokens": 40, "thinking": {"type": "enabled", "budget_tokens": 7}}
    request = anthropic.parse(MESSAGES, body | {"output_config": output_config})
    result = request.call.submit(engine).result()
    assert 7 <= result.tokens.index(THOUGHT_END) <= 10  # a character may have to be completed first
    thought, answer = request.reply(result, id="1", created=0, model="m")["content"]
    assert (thought["type"], answer["type"]) == ("thinking", "text")
    if output_config:
        jsonschema.validate(json.loads(answer["text"]), COUNT)


def check_forced_calls(engine):
    def last_call(amount):
        return dict.fromkeys([END_OF_TEXT, TURN_END, token_of("]")], amount)

    for name, amount in (("count", 100), ("trip", -100)):
        bias = last_call(100) | {token_of("c"): amount}
        choices = ask(engine, range(3), bias, tools=tools(), tool_choice="required")
        assert list(map(valid_calls, choices)) == [[name]] * 3
    only = {"type": "function", "function": {"name": "trip"}}
    for choice in ask(engine, tools=tools(), tool_choice=only):
        assert valid_calls(choice) == ["trip"] and choice["message"]["content"] is None
    endless = {"tools": tools()[1:], "tool_choice": "required", "logit_bias": last_call(-100)}
    assert len(ask(engine, [0], max_tokens=200, **endless)[0]["message"]["tool_calls"]) > 1
    assert valid_calls(ask(engine, [0], parallel_tool_calls=False, **endless)[0]) == ["count"]


def test_forced_calls_in_json(engine):
    check_forced_calls(engine)


def test_forced_calls_in_xml(start):
    with start("xml") as engine:
        check_forced_calls(engine)


def test_forced_and_strict_calls_in_a_list(start):
    with start("list") as engine:
        check_forced_calls(engine)
        free = {"tools": tools(strict=True), "parallel_tool_calls": False}
        choices = ask(engine, logit_bias={CALL_LIST: 5}, **free)
        assert all(map(valid_calls, choices)) and any(choice["message"]["content"] for choice in choices)
        (prose,) = ask(engine, [0], logit_bias={CALL_LIST: -100, TURN_END: 5}, **free)
        assert prose["finish_reason"] == "stop" and "tool_calls" not in prose["message"]


def test_speculation_changes_no_constrained_answer(engine, start):
    schema = {"type": "array", "items": COUNT, "minItems": 6, "maxItems": 6}
    before = engine.statistics().drafts
    drafted = [ask(engine, [seed], **fitting(schema)) for seed in range(3)]
    after = engine.statistics().drafts
    assert after.offered - before.offered > after.accepted - before.accepted > 0
    with start("json", speculation__drafter="none") as plain:
        assert [ask(plain, [seed], **fitting(schema)) for seed in range(3)] == drafted
    jsonschema.validate(json.loads(drafted[0][0]["message"]["content"]), schema)


def test_a_long_chain_of_references_compiles(engine):
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {"const": 7}}
    (choice,) = ask(engine, [0], **fitting({"$defs": chain, "$ref": "#/$defs/d0"}))
    assert choice["message"]["content"] == "7"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, "cannot be enforced"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"enum": list(range(100_000))}, "more than 262144 characters"),
    ],
)
def test_a_bad_schema_fails_alone(engine, schema, message):
    with pytest.raises(InputError, match=message) as refusal:
        ask(engine, [0], **fitting(schema))
    assert refusal.value.code == "invalid_schema"
    assert ask(engine, [0], **fitting({"const": 7}))[0]["message"]["content"] == "7"


def test_a_request_can_be_cancelled_while_its_grammar_compiles(engine):
    wide = {"type": "object", "properties": {f"p{n}": SMALL for n in range(500)}}
    assert openai.parse(CHAT, {"messages": user("Go."), **fitting(wide)}).call.submit(engine).cancel()
    ask(engine, [0], **fitting(COUNT))
    totals = engine.statistics()
    assert (totals.running, totals.waiting, totals.used_pages) == (0, 0, 0)
