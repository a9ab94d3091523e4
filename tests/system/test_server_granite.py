"""A whole tool round trip with a real model."""

import json

import pytest
from serving import ANTHROPIC_TOOLS, OPENAI_TOOLS, serving, user

pytestmark = pytest.mark.granite

QUESTION = user("What is the weather in Oslo right now?")
FORECAST = '{"temperature": -17, "sky": "snow"}'


@pytest.fixture(scope="module")
def server(granite_folder):
    with serving({"model.source": str(granite_folder), "model.context": 1024, "device": []}) as server:
        yield server


def test_with_the_openai_client(server):
    messages = [{"role": "system", "content": "You are a helpful agent."}, *QUESTION]  # so no date is printed
    asked = server.chat(messages, False, tools=OPENAI_TOOLS, max_tokens=60).choices[0]
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments)["city"] == "Oslo"

    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    reply = server.chat(messages, True, tools=OPENAI_TOOLS, max_tokens=40)
    assert "17" in reply.choices[0].message.content and reply.usage.prompt_tokens_details.cached_tokens


def test_with_the_anthropic_client(server):
    options = {"system": "You are a helpful agent.", "tools": ANTHROPIC_TOOLS}
    asked = server.message(QUESTION, True, 60, tool_choice={"type": "any"}, **options)
    (call,) = asked.content
    assert (asked.stop_reason, call.name, call.input["city"]) == ("tool_use", "get_weather", "Oslo")

    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}])
    reply = server.message(
        [*QUESTION, {"role": "assistant", "content": [call]}, *result], False, 40, **options
    )
    assert "17" in reply.content[0].text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_suffix_becomes_the_models_own_markers(server):
    prefix, suffix = "def add(a, b):\n    total = ", "\n    return total\n"
    options = {"model": "any", "max_tokens": 4, "temperature": 0, "logprobs": 0}
    filled = server.openai.completions.create(prompt=prefix, suffix=suffix, **options)
    spelled = f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"
    assert filled.choices == server.openai.completions.create(prompt=spelled, **options).choices
