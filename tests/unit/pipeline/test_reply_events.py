"""Each API's events, written from made-up deltas and checked against the SDKs' own types."""

import json
import random
from types import SimpleNamespace

import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from strata.model.text.chat import Delta, join_deltas
from strata.pipeline import StrataError
from strata.pipeline.protocols.anthropic import Messages
from strata.pipeline.protocols.base import Stamp
from strata.pipeline.protocols.openai import ChatCompletion
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.responses import Responses
from strata.pipeline.server.log import PrefillProgress
from strata.workers.messages import Update

STAMP = Stamp("0a", 0, "model")
HI = [{"role": "user", "content": "Hi"}]
PATCH = '*** Begin "Patch"\n\\ é 😀\n'
ARGUMENTS = ['{"cmd": "ls"}', json.dumps({"input": PATCH})]
TOOLS = [
    {"type": "namespace", "name": "group", "description": "", "tools": [{"type": "function", "name": "run"}]},
    {"type": "custom", "name": "patch"},
]
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def answer(seed):
    """Reasoning, content and two calls, cut at random places."""
    rng, deltas = random.Random(seed), []
    whole = [("reasoning", "Let me see."), ("content", "One moment.")]
    whole += [
        ("call", "group__run"),
        ("arguments", ARGUMENTS[0]),
        ("call", "patch"),
        ("arguments", ARGUMENTS[1]),
    ]
    for kind, text in whole:
        while text:
            size = len(text) if kind == "call" else rng.randint(1, 5)
            deltas.append(Delta(kind, text[:size]))
            text = text[size:]
    return deltas


def result_of(deltas):
    reasoning, text, calls = join_deltas(deltas)
    usage = SimpleNamespace(prompt_tokens=5, cached_tokens=0, completion_tokens=9)
    ending = {"finish_reason": "stop", "stop": 2, "seed": None, "logprobs": None, "spellings": {}}
    return SimpleNamespace(
        reasoning=reasoning, text=text, tool_calls=calls, usage=usage, reasoning_tokens=3, **ending
    )


def parsed(written):
    lines = b"".join(written).decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def streamed(request, deltas):
    """The events that come before the result, and those after it."""
    events = request.events(STAMP)
    early = events.push(0, Update(request=0, prompt_tokens=5))
    for delta in deltas:
        early += events.push(0, Update(request=0, deltas=[delta]))
    return parsed(early), parsed(events.finish([result_of(deltas)]))


def test_chat_chunks_carry_each_calls_arguments_as_they_come():
    early, _ = streamed(ChatCompletion({"messages": HI}), answer(0))
    deltas = [ChatCompletionChunk.model_validate(each).choices[0].delta for each in early]
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert ["".join(c.function.arguments for c in calls if c.index == n) for n in (0, 1)] == ARGUMENTS
    assert len({call.id for call in calls if call.id}) == 2 < len(calls)


def test_anthropics_blocks_carry_them_too():
    early, late = streamed(Messages({"messages": HI, "max_tokens": 9}), answer(0))
    events = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(early)
    deltas = [each for each in events if each.type == "content_block_delta"]
    assert ["".join(d.delta.partial_json for d in deltas if d.index == n) for n in (2, 3)] == ARGUMENTS
    assert [each["index"] for each in early + late if each["type"] == "content_block_stop"] == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(8))
def test_a_streamed_response_ends_with_the_whole_one(seed):
    body = {"input": "Hi", "tools": TOOLS, "reasoning": {"summary": "auto" if seed % 2 else None}}
    request, deltas = Responses(body, ResponseStore()), answer(seed)
    early, late = streamed(request, deltas)
    assert [RESPONSE_EVENT.validate_python(each).sequence_number for each in early + late] == list(
        range(len(early + late))
    )
    whole = request.reply([result_of(deltas)], STAMP)
    assert late[-1]["response"] == whole
    assert [each["item"] for each in early + late if each["type"].endswith("item.done")] == whole["output"]
    pieces = [
        "".join(each.get("delta", "") for each in early if each.get("output_index") == n) for n in range(4)
    ]
    assert pieces == ["Let me see.", "One moment.", ARGUMENTS[0], PATCH]
    function, custom = whole["output"][2:]
    assert (function["namespace"], function["name"], custom["input"]) == ("group", "run", PATCH)


def test_a_response_pings_and_fails_with_events():
    events = Responses({"input": "Hi"}, ResponseStore()).events(STAMP)
    events.push(0, Update(request=0, prompt_tokens=5))
    written = parsed(events.ping() + events.fail(StrataError("the primary died")))
    kinds = [RESPONSE_EVENT.validate_python(each).type for each in written]
    assert kinds == ["response.in_progress", "error", "response.failed"]


def test_a_long_prompt_logs_its_progress_but_not_each_step(capsys):
    update = Update(request=0, prompt_tokens=20_000, prefilled=5_000)
    for every_s in (0, 1000):
        PrefillProgress("/v1/messages", every_s).observe(update)
    assert capsys.readouterr().err == "strata: /v1/messages prefill: 5,000 of 20,000 tokens (25%)\n"
