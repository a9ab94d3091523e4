"""Grammars, on a model with random weights: it would never write JSON unless it had to."""

import json

import jsonschema
import pytest
from running import settings
from tiny_models import CHAT_TEMPLATE, END_OF_TEXT, FEW_EXPERTS, TURN_END, rewrite

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Engine, InputError, Request, Tool

REASONING_END, CALL_LIST = 296, 297  # padding in the tiny vocabulary; the two ids after them stay so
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
TOOLS = [Tool(name, schema=schema, strict=True) for name, schema in SCHEMAS.items()]


def token_of(letter):
    return 3 + ord(letter) - ord("!")


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    """It has Granite's format, whose opener is a control token. Unit tests cover the others' grammars."""
    source = tiny_gguf("qwen3moe", **FEW_EXPERTS)
    tokens, types = (GgufFile(source).metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    tokens[REASONING_END], tokens[CALL_LIST] = "</think>", "<|tool_call|>"
    types[REASONING_END] = types[CALL_LIST] = 3
    metadata = {
        "tokenizer.ggml.tokens": tokens[:-1],  # so the model has an id that the tokenizer lacks
        "tokenizer.ggml.token_type": types[:-1],
        "tokenizer.chat_template": f"{{# <|tool_call|> #}}{CHAT_TEMPLATE}{{{{ '<think>\\n' }}}}",
    }
    return rewrite(source, tmp_path_factory.mktemp("grammar") / "model.gguf", metadata)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(overrides=settings(model, model__context=1024, speculation__min_p=0)) as engine:
        yield engine


def request(**fields):
    return Request(messages=[{"role": "user", "content": "Go."}], **{"thinking": False} | fields)


def ask(engine, seeds=range(6), bias=None, max_tokens=400, **fields):
    sampling = {"temperature": 1, "max_tokens": max_tokens, "logit_bias": bias}
    futures = [engine.submit(request(**fields), seed=seed, **sampling) for seed in seeds]
    return [future.result() for future in futures]


def valid_calls(result):
    assert result.finish_reason == "stop"
    for call in result.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
    return [call.name for call in result.tool_calls]


def test_answers_fit_the_schema(engine):
    results = ask(engine, schema=TRIP)
    for result in results:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), TRIP)
    assert len({result.text for result in results}) == len(results)


@pytest.mark.parametrize("ending", [REASONING_END, TURN_END])
def test_only_the_content_is_constrained_however_the_reasoning_ends(engine, ending):
    results = ask(engine, thinking=True, bias={ending: 4}, schema=COUNT)
    for result in results:
        jsonschema.validate(json.loads(result.text), COUNT)
    assert any(result.reasoning for result in results)


@pytest.mark.parametrize("schema", [None, COUNT])
def test_reasoning_ends_at_its_budget(engine, schema):
    bias = dict.fromkeys([END_OF_TEXT, TURN_END, REASONING_END], -20)
    for result in ask(engine, range(3), bias, 40, thinking=True, reasoning_budget=7, schema=schema):
        assert 7 <= result.tokens.index(REASONING_END) <= 12  # a character may have to be completed first
        assert result.reasoning and result.reasoning_tokens == result.tokens.index(REASONING_END) + 1
        jsonschema.validate(json.loads(result.text) if schema else result.text, schema or {"minLength": 1})


def test_an_answer_that_the_router_continued_has_the_bits_of_its_tokens(engine):
    sampling = {"max_tokens": 20, "ignore_eos": True, "state_hash": True, "temperature": 1, "seed": 1}
    asked = request(thinking=True, reasoning_budget=5)
    whole = engine.generate(asked, **sampling)
    closed = whole.tokens.index(REASONING_END) + 1
    ids = engine.tokenize(asked).result().tokens + whole.tokens[:closed]
    rest = engine.generate(ids, **sampling | {"max_tokens": 20 - closed})
    assert (rest.tokens, rest.state_hash) == (whole.tokens[closed:], whole.state_hash)


def test_forced_and_strict_calls(engine):
    last_call = {token_of("]"): 100}
    for name, amount in (("count", 100), ("trip", -100)):
        results = ask(
            engine, range(3), last_call | {token_of("c"): amount}, tools=TOOLS, tool_choice="required"
        )
        assert list(map(valid_calls, results)) == [[name]] * 3
    for result in ask(engine, tools=TOOLS, forced_tool="trip"):
        assert valid_calls(result) == ["trip"] and not result.text
    endless = {"tools": TOOLS[1:], "tool_choice": "required", "bias": {token_of("]"): -100}}
    assert len(ask(engine, [0], max_tokens=200, **endless)[0].tool_calls) > 1
    assert valid_calls(ask(engine, [0], parallel_calls=False, **endless)[0]) == ["count"]
    results = ask(
        engine, bias={CALL_LIST: 5, TURN_END: -9, END_OF_TEXT: -9}, tools=TOOLS, parallel_calls=False
    )
    assert all(map(valid_calls, results)) and any(result.text for result in results)


def test_with_tool_choice_none_the_model_cannot_open_a_call(engine):
    (result,) = ask(engine, [0], {CALL_LIST: 100}, 10, tools=TOOLS, tool_choice="none")
    assert CALL_LIST not in result.tokens and result.text and not result.tool_calls


def test_speculation_changes_no_constrained_answer(engine, model):
    def answers(engine):
        return [ask(engine, [seed], schema=schema)[0].text for seed in range(3)]

    schema = {"type": "array", "items": COUNT, "minItems": 6, "maxItems": 6}
    before = engine.statistics().drafts
    drafted = answers(engine)
    after = engine.statistics().drafts
    assert after.offered - before.offered > after.accepted - before.accepted > 0
    with Engine(overrides=settings(model, model__context=1024, speculation__drafter="none")) as plain:
        assert answers(plain) == drafted
    jsonschema.validate(json.loads(drafted[0]), schema)


def test_a_long_chain_of_references_compiles(engine):
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {"const": 7}}
    assert ask(engine, [0], schema={"$defs": chain, "$ref": "#/$defs/d0"})[0].text == "7"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, "cannot be enforced"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"enum": list(range(200_000))}, "more than 1048576 characters"),
    ],
)
def test_a_bad_schema_fails_alone(engine, schema, message):
    with pytest.raises(InputError, match=message) as refusal:
        ask(engine, [0], schema=schema)
    assert refusal.value.code == "invalid_schema"
    assert ask(engine, [0], schema={"const": 7})[0].text == "7"


def test_a_request_can_be_cancelled_while_its_grammar_compiles(engine):
    wide = {"type": "object", "properties": {f"p{n}": SMALL for n in range(500)}}
    assert engine.submit(request(schema=wide)).cancel()
    ask(engine, [0], schema=COUNT)
    totals = engine.statistics()
    assert (totals.running, totals.waiting, totals.used_pages) == (0, 0, 0)
