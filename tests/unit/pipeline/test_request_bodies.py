"""What the bodies of real clients become, without an engine."""

import base64
import contextlib
import copy
import json
import random

import msgspec
import pytest

from strata.pipeline import InputError
from strata.pipeline.protocols.anthropic import Messages
from strata.pipeline.protocols.errors import Rejection
from strata.pipeline.protocols.openai import ChatCompletion
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.responses import Responses
from strata.pipeline.protocols.routes import post_routes
from strata.pipeline.server.json_body import JsonBody

HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
OBJECT = {"type": "object", "properties": {}}


def chat(messages, **body):
    return ChatCompletion({"messages": messages, **body}).prompts[0]


def message(messages, **body):
    return Messages({"messages": messages, "max_tokens": 1, **body}).prompts[0]


def response(items, **body):
    return Responses({"input": items, **body}, ResponseStore()).prompts[0]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def test_other_servers_spellings():
    assert chat([HI], logit_bias=[[5, -1]]).sampling.logit_bias == {"5": -1}
    assert [chat([HI], thinking={"type": kind}).thinking for kind in ("enabled", "disabled")] == [True, False]
    begun = [HI, {"role": "assistant", "content": "Well,"}]
    assert chat(begun, continue_final_message=True, add_generation_prompt=False).answer_start == "Well,"
    with pytest.raises(InputError, match="add_generation_prompt"):
        chat(begun, add_generation_prompt=False)


def test_anthropics_server_tools_are_left_out_unless_the_request_is_about_them():
    search, own = {"type": "web_search_20250305", "name": "search"}, {"name": "own", "input_schema": OBJECT}
    assert [tool.name for tool in message([HI], tools=[search, own]).tools] == ["own"]
    for body in (
        {"tools": [search]},
        {"tools": [search, own], "tool_choice": {"type": "tool", "name": "search"}},
        {"tools": [{"type": "bash_20250124", "name": "bash"}, own]},  # the client would miss it
    ):
        with pytest.raises(InputError, match="not supported"):
            message([HI], **body)


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (IMAGE, "'image'"),
        ({"type": "tool_reference", "tool_name": "late"}, "call the tool late"),
        ({"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "'document'"),
        ({"type": "from_next_year"}, "'from_next_year'"),
    ],
)
def test_a_line_stands_in_for_a_tool_result_that_is_not_text(block, words):
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("Here:"), block]}
    first, line = message([HI, user(result)]).messages[-1]["content"].split("\n")
    assert first == "Here:" and words in line and "left out" in line.lower()


def test_an_image_is_refused_only_in_the_question_itself():
    with pytest.raises(InputError, match=r"messages\[0\].content\[1\].*image_url"):
        chat([user(text("What is this?"), IMAGE_URL), {"role": "system", "content": "Be brief."}])
    assert "Left out" in chat([user(IMAGE_URL), HI]).messages[0]["content"]
    after_tool = chat([HI, {"role": "tool", "content": "See the image."}, user(IMAGE_URL)])
    assert "Left out" in after_tool.messages[-1]["content"]
    output = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]}
    assert "input_image" in response([HI, output]).messages[-1]["content"]


def test_text_documents_are_text():
    data = "data:text/plain;base64," + base64.b64encode(b"Cats purr.").decode()
    file = {"filename": "Cats", "file_data": data}
    requests = [
        message([user({"type": "document", "title": "Cats", "source": source})])
        for source in (
            {"type": "text", "data": "Cats purr."},
            {"type": "content", "content": [text("Cats purr.")]},
        )
    ]
    requests += [
        message([user({"type": "search_result", "title": "Cats", "content": [text("Cats purr.")]})]),
        chat([user({"type": "file", "file": file})]),
        response([user({"type": "input_file", **file})]),
    ]
    assert {request.messages[0]["content"] for request in requests} == {"Cats\nCats purr."}


@pytest.mark.parametrize(
    "line",
    [
        "x-anthropic-billing-header: cc_version=2.1.9.a1f; cc_entrypoint=cli; cch=0a1b2;",
        "x-anthropic-billing-header: cc_version=2.1.9.a1f; cc_entrypoint=sdk-cli;",
        "\n X-Anthropic-Billing-Header: cc_version=2.1.9.a1f\r",
        "x-anthropic-billing-header: 4f0a",
        "x-other: cch=77777",
    ],
)
def test_a_billing_line_is_dropped(line):
    rules = "Rules: a=b;\nx-anthropic-billing-header: is a header."
    requests = [
        message([HI], system=[text(line), text(rules)]),
        message([HI], system=f"{line}\n\n{rules}"),
        chat([{"role": "system", "content": line}, {"role": "developer", "content": [text(rules)]}, HI]),
        response("Hi", instructions=f"{line}\n{rules}"),
    ]
    if line.endswith(";"):  # a proxy may join the blocks with nothing between them
        requests.append(chat([{"role": "system", "content": line + rules}, HI]))
    for request in requests:
        assert request.messages == [{"role": "system", "content": rules}, HI]


def test_every_api_gives_the_same_effort():
    requests = [
        chat([HI], reasoning_effort="high"),
        chat([HI], reasoning={"effort": "high"}),
        message([HI], output_config={"effort": "high"}),
        response("Hi", reasoning={"effort": "high"}),
    ]
    assert {(request.effort, request.thinking) for request in requests} == {("high", None)}
    assert message([HI]).thinking is False
    assert message([HI], output_config={"effort": "high"}, thinking={"type": "disabled"}).thinking is False


def test_tools_may_be_added_and_removed_on_the_way():
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"definition": {"name": "new", "input_schema": OBJECT}}},
    ]
    tools = [{"name": name, "input_schema": OBJECT} for name in ("old", "kept")]
    request = message([HI, {"role": "system", "content": changes}], tools=tools)
    assert ([tool.name for tool in request.tools], request.messages) == (["kept", "new"], [HI])


def test_responses_tools_are_flat_functions():
    function = {"type": "function", "name": "run", "parameters": OBJECT}
    tools = [
        function,
        {"type": "namespace", "name": "group", "tools": [function]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /x/"}},
        {"type": "web_search"},
    ]
    call = {"type": "function_call", "call_id": "c", "namespace": "group", "name": "run", "arguments": "{}"}
    request = response([HI, call], tools=tools)
    assert [tool.name for tool in request.tools] == ["run", "group__run", "patch"]
    assert "start: /x/" in request.tools[2].description
    assert request.messages[1]["tool_calls"][0]["function"]["name"] == "group__run"
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    request = response("Hi", tools=tools, tool_choice=allowed)
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["patch"], "required")


FUNCTION = {"name": "f", "description": "d", "parameters": OBJECT, "strict": True}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [text("a")]}}
FULL_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            user(text("a"), {"type": "file", "file": {"file_data": "data:text/plain;base64,YQ=="}}),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "content": [IMAGE_URL]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": OBJECT}},
        **{"n": 2, "seed": 1, "stop": ["a"], "mirostat": 0, "continue_final_message": False},
    },
    "/v1/completions": {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "max_tokens": 0, "n": 2},
    "/v1/messages": {
        "system": [text("a")],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "", "signature": "strata:YQ=="}],
            },
            {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "f"}}]},
            user({"type": "tool_result", "tool_use_id": "c", "content": [DOCUMENT], "is_error": True}),
        ],
        "tools": [{"name": "f", "input_schema": OBJECT, "input_examples": [{}]}],
        **{"max_tokens": 1, "thinking": {"type": "adaptive"}, "thread": {"type": "create"}},
    },
    "/v1/responses": {
        "input": [
            HI,
            {"type": "reasoning", "summary": [text("a")], "encrypted_content": "strata:YQ=="},
            {"type": "custom_tool_call", "call_id": "c", "name": "p", "input": "a"},
            {"type": "function_call_output", "call_id": "c", "output": [text("a")]},
            {
                "type": "additional_tools",
                "tools": [{"type": "custom", "name": "p", "format": {"definition": "a"}}],
            },
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": OBJECT}},
    },
    "/tokenize": {"content": "a", "with_pieces": True},
}


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [each for key, inner in items for each in [(*path, key), *places(inner, (*path, key))]]


@pytest.mark.parametrize("route", FULL_BODIES)
def test_any_value_in_any_place_is_read_or_refused(route):
    parse = post_routes(ResponseStore())[route]
    parse(FULL_BODIES[route])
    for *path, last in places(FULL_BODIES[route]):
        for value in (None, True, -1, 10**30, 1.5, "", "strata:é", [], [[]], [None], {}, {"type": []}, [{}]):
            parent = body = copy.deepcopy(FULL_BODIES[route])
            for key in path:
                parent = parent[key]
            parent[last] = value
            with contextlib.suppress(InputError, Rejection):
                assert msgspec.json.encode(getattr(parse(body), "prompts", None))


def test_the_store_drops_the_least_recently_used_response():
    store = ResponseStore(capacity=3500)
    for name in "abcd":
        store.add({"id": name}, [{"content": "x" * 1000}])
        store.find("a")
    assert [name for name in "abcd" if store.find(name)] == ["a", "c", "d"]


def collected(data, rng):
    body, start = JsonBody(1 << 30), 0
    while start < len(data):
        body.add(data[start : (start := start + rng.randint(1, 6))])
    return body


@pytest.mark.parametrize("seed", range(30))
def test_punctuation_in_strings_counts_as_no_value_in_any_chunking(seed):
    rng = random.Random(seed)
    strings = ["".join(rng.choices('\\",[{a', k=rng.randrange(12))) for _ in range(20)]
    data, plain = (json.dumps(each).encode() for each in (strings, ["a"] * 20))
    body = collected(data, rng)
    assert body.memory - len(data) == collected(plain, rng).memory - len(plain) > 0
    assert body.decode() == strings


def test_too_many_values_are_refused_before_the_rest_arrives():
    with pytest.raises(InputError, match="JSON values"):
        JsonBody(16 << 20).add(b"[" + b"[]," * 300_000)


def test_half_an_emoji_does_not_spoil_a_body():
    assert collected(rb'["cut \ud83d", "\ud83d\ude00 \\ud83d"]', random.Random(0)).decode() == [
        "cut ?",
        "😀 \\ud83d",
    ]
