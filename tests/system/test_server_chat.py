"""The official clients, against a server whose model recites the script that the last message names."""

import json

import anthropic
import openai
import pytest
from running import settings
from scripted_model import script_ids, write_reciter
from serving import ANTHROPIC_TOOLS, CHAT, OPENAI_TOOLS, RESPONSES, RESPONSES_TOOLS, serving, user
from tiny_models import FEW_EXPERTS

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer

CONTEXT = 1024
SCRIPTS = {
    "count": [b"one", b" two", b" three", b" four", b" five"],
    "euro": [b"5 \xe2\x82", b"\xac", b" \xe6", b"'s"],
    "plan": [
        *(b"<think>", b"\nIt is; so.\n", b"</think>", b"\n\nOne moment.\n<tool", b'_call>\n{"name": "get_'),
        *(b'weather", "arguments": {"city": "Os', b'lo", "days": 2}}\n</tool_', b"call>"),
    ],
}
TEMPLATE = (
    "{% if reasoning_effort is defined %}{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('unknown effort') }}{% endif %}{{ reasoning_effort }}{% endif %}"
    "{# <think> #}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>{{ messages[-1].content }}"
)
COUNT, PLAN = user("[[count]]"), user("[[plan]]")
THINK = {"thinking": {"type": "adaptive"}}

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("reciter") / "reciter.gguf"
    return write_reciter(
        tiny_gguf("qwen3moe", **FEW_EXPERTS), path, SCRIPTS, {"tokenizer.chat_template": TEMPLATE}
    )


@pytest.fixture(scope="module")
def server(model):
    overrides = settings(model, model__context=CONTEXT, sampling__max_tokens=3)
    with serving(overrides, explain_cache=True) as server:
        yield server


def test_models(server):
    for client in (server.openai, server.anthropic):
        assert (
            [each.id for each in client.models.list()]
            == [client.models.retrieve("reciter").id]
            == ["reciter"]
        )
    with pytest.raises(openai.NotFoundError, match="the only model is reciter"):
        server.openai.models.retrieve("other")


@both_ways
def test_a_chat_completion(server, model, stream):
    reply = server.chat(COUNT, stream)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.role, choice.message.content) == ("assistant", "one two three four five")
    assert (choice.finish_reason, reply.model) == ("stop", "reciter")
    prompt = len(Tokenizer(GgufFile(model)).encode_chat(COUNT))
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 6, prompt + 6)


@both_ways
def test_a_message(server, stream):
    reply = server.message(COUNT, stream, system="Be brief.")
    assert ([block.text for block in reply.content], reply.stop_reason) == (
        ["one two three four five"],
        "end_turn",
    )
    counted = server.anthropic.messages.count_tokens(model="any", messages=COUNT, system="Be brief.")
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens
    assert reply.usage.output_tokens == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_continues_text_or_ids(server, model):
    ids = Tokenizer(GgufFile(model)).encode("[[count]]")
    for prompt in ("[[count]]", ["[[count]]"], ids, [ids]):
        (choice,) = server.openai.completions.create(model="any", prompt=prompt).choices
        assert (choice.text, choice.finish_reason) == ("one two three", "length")  # the config's max_tokens
    unlimited = server.openai.completions.create(model="any", prompt=ids, max_tokens=-1)
    assert unlimited.choices[0].text == "one two three four five"
    chunks = list(server.lenient_openai.completions.create(model="any", prompt=ids, stream=True, logprobs=1))
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].text == "one" and "".join(choice.text for choice in choices) == "one two three"
    assert [offset for choice in choices[:-1] for offset in choice.logprobs.text_offset] == [0, 3, 7]


@both_ways
def test_stop_strings_and_limits(server, stream):
    choice = server.chat(COUNT, stream, stop="three four").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one two ", "stop")
    choice = server.chat(COUNT, stream, max_completion_tokens=2).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one two", "length")
    reply = server.message(COUNT, stream, stop_sequences=["six", "o th"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "one tw",
        "stop_sequence",
        "o th",
    )


def test_a_stop_string_does_not_end_a_thought(server):
    message = server.chat(PLAN, False, stop=[";", "."]).choices[0].message
    assert (message.reasoning_content, message.content) == ("It is; so.", "One moment")


@both_ways
def test_logprobs_and_broken_characters(server, model, stream):
    choice = server.chat(user("[[euro]]"), stream, logprobs=True, top_logprobs=2).choices[0]
    assert choice.message.content == "5 € \ufffd's"
    assert [bytes(entry.bytes) for entry in choice.logprobs.content] == SCRIPTS["euro"]
    expected = server.engine.generate(user("[[euro]]"), logprobs=2, max_tokens=4).logprobs
    for entry, own in zip(choice.logprobs.content, expected, strict=True):
        assert [top.logprob for top in (entry, *entry.top_logprobs)] == [own.logprob, *dict(own.top).values()]


def test_a_last_assistant_message_is_continued(server):
    reply = server.message([*user("Count."), {"role": "assistant", "content": "[[count]]"}], False)
    assert reply.content[0].text == "one two three four five"


@both_ways
def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(server, stream):
    with pytest.raises(
        openai.BadRequestError, match=rf"maximum context length is {CONTEXT} tokens"
    ) as refusal:
        server.chat(user("x" * 600), stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="exceeds the context window") as refusal:
        server.respond("x" * 200_000, stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT - 1}"):
        server.message(user("x" * 600), stream)
    assert (
        server.anthropic.messages.count_tokens(model="any", messages=user("x" * 600)).input_tokens > CONTEXT
    )


def test_a_streamed_response_past_the_context_fails_with_the_event_that_codex_compacts_on(server):
    status, text = server.fetch(RESPONSES, {"input": "x" * 2000, "stream": True})
    events = [
        json.loads(line.removeprefix("data:")) for line in text.splitlines() if line.startswith("data:")
    ]
    assert (status, events[0]["type"], events[-1]["type"]) == (200, "response.created", "response.failed")
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert server.fetch(RESPONSES, {"input": "x" * 2000})[0] == 400
    assert server.fetch(RESPONSES, {"input": "x", "stream": True, "top_p": 2})[0] == 400


def test_a_grammar_that_fails_in_the_middle_of_an_answer_fails_its_request_alone(server):
    """It compiles, but llguidance gives up at the value, which has more than 2,000 alternatives."""
    choices = [{"type": "object", "properties": {f"k{n}": {"const": n}}} for n in range(2100)]
    properties = {"ok": {"type": "boolean"}, "value": {"anyOf": choices}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
    options |= {"model": "any", "messages": [*COUNT, {"role": "user", "content": "Go."}]}
    pieces = []
    with pytest.raises(openai.APIError, match="cannot be enforced"):
        for chunk in server.openai.chat.completions.create(
            stream=True, logit_bias={ord("{") - 30: 100}, **options
        ):
            assert chunk.choices[0].finish_reason is None
            pieces.append(chunk.choices[0].delta.content or "")
    assert "".join(pieces).startswith('{"ok": ')
    assert server.chat(COUNT, False).choices[0].finish_reason == "stop"
    assert server.engine.statistics().used_pages == 0


@both_ways
def test_openai_gets_reasoning_content_and_calls_apart(server, stream):
    choice = server.chat(PLAN, stream, tools=OPENAI_TOOLS, extra_body={"enable_thinking": True}).choices[0]
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("It is; so.", "One moment.")
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}


@both_ways
def test_anthropic_gets_them_as_blocks(server, stream):
    reply = server.message(PLAN, stream, tools=ANTHROPIC_TOOLS, **THINK)
    thought, text, call = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("It is; so.", "One moment.", "tool_use")
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo", "days": 2})


def test_both_protocols_give_the_template_the_same_history(server, model):
    """Arguments come as a string or as an object, and the template needs an object."""
    ours = server.chat(PLAN, False, tools=OPENAI_TOOLS).choices[0].message
    history = [*PLAN, ours, {"role": "tool", "tool_call_id": ours.tool_calls[0].id, "content": "[[count]]"}]
    first = server.chat(history, False, tools=OPENAI_TOOLS).usage.prompt_tokens

    blocks = server.message(PLAN, False, tools=ANTHROPIC_TOOLS, **THINK).content
    result = {
        "type": "tool_result",
        "tool_use_id": blocks[-1].id,
        "content": [{"type": "text", "text": "[[count]]"}],
    }
    history = [*PLAN, {"role": "assistant", "content": blocks}, *user([result])]
    usage = server.message(history, False, tools=ANTHROPIC_TOOLS, **THINK).usage

    rendered = (
        f"{json.dumps(OPENAI_TOOLS)}#user [[plan]]##assistant It is; so.One moment."
        "<tool_call>get_weather city=Oslo days=2##tool [[count]]##[[count]]"
    )
    assert first == usage.input_tokens + usage.cache_read_input_tokens
    assert first == len(Tokenizer(GgufFile(model)).encode(rendered))  # with `#` for each control token
    assert usage.cache_read_input_tokens == first - 1  # so the two prompts are the same


@both_ways
def test_a_cut_off_call_is_length_and_does_not_spoil_later_turns(server, stream):
    choice = server.chat(PLAN, stream, tools=OPENAI_TOOLS, max_tokens=6).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("length", '{"city": "Os')
    history = [
        *PLAN,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "[[count]]"},
    ]
    assert server.chat(history, stream, tools=OPENAI_TOOLS).choices[0].finish_reason == "stop"

    forced = server.chat(COUNT, stream, tools=OPENAI_TOOLS, tool_choice="required", max_tokens=10).choices[0]
    assert forced.finish_reason == "length" and not forced.message.content
    assert server.message(PLAN, stream, 6, tools=ANTHROPIC_TOOLS, **THINK).stop_reason == "max_tokens"


def test_with_tool_choice_none_the_prompt_stays_and_no_call_is_made(server):
    first = server.chat(PLAN, False, tools=OPENAI_TOOLS).usage.prompt_tokens
    options = {"max_tokens": 20, "tools": OPENAI_TOOLS, "tool_choice": "none"}
    again = server.chat(PLAN, False, **options)
    assert cached(again) == first - 1 and not again.choices[0].message.tool_calls
    reply = server.message(PLAN, True, 20, tools=ANTHROPIC_TOOLS, tool_choice={"type": "none"}, **THINK)
    assert reply.usage.cache_read_input_tokens == first - 1 and reply.stop_reason != "tool_use"


def prompt_of(server, **body):
    tokens = server.fetch("/tokenize", body)[1]["tokens"]
    return server.fetch("/detokenize", {"tokens": tokens})[1]["content"]


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("medium", "medium"), ("max", "xhigh")])
def test_every_api_gets_the_templates_nearest_effort(server, effort, level):
    assert prompt_of(server, messages=COUNT, reasoning_effort=effort).startswith(f"{level}<|im_start|>")
    shared = server.chat(COUNT, False, reasoning_effort=effort).usage.prompt_tokens - 1
    assert (
        server.message(COUNT, False, output_config={"effort": effort}).usage.cache_read_input_tokens == shared
    )
    usage = server.respond(COUNT, False, reasoning={"effort": effort}).usage
    assert usage.input_tokens_details.cached_tokens == shared
    assert server.chat(COUNT, False, reasoning_effort="high").choices[0].finish_reason == "stop"


def test_leading_system_and_developer_messages_all_stay_system_text(server):
    messages = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, *COUNT]
    system, _, rest = prompt_of(server, messages=messages).partition("<|im_start|>user")
    assert "One." in system and "Two." in system and "developer" not in system and rest
    same = server.respond(messages[1:], False, instructions="One.").usage.input_tokens
    assert cached(server.chat(messages, False)) == same - 1


def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(server):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    for strict, status in ((False, 200), (True, 400)):
        tool = {"type": "function", "name": "tag", "parameters": schema, "strict": strict}
        fitting = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        forced = {"input": COUNT, "max_output_tokens": 2, "tools": [tool], "tool_choice": "required"}
        assert server.fetch(RESPONSES, forced)[0] == status
        assert (
            server.fetch(CHAT, {"messages": COUNT, "max_tokens": 2, "response_format": fitting})[0] == status
        )


def test_arguments_stream_before_their_call_has_ended(server):
    """The answer is cut off inside the call, so nothing that waited for its end could have been sent."""
    options = {"model": "any", "stream": True}
    chunks = server.openai.chat.completions.create(messages=PLAN, tools=OPENAI_TOOLS, max_tokens=6, **options)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (calls[0].function.name, calls[0].function.arguments) == ("get_weather", "")
    events = server.anthropic.messages.create(
        messages=PLAN, tools=ANTHROPIC_TOOLS, max_tokens=6, **THINK, **options
    )
    items = server.openai.responses.create(input=PLAN, tools=RESPONSES_TOOLS, max_output_tokens=6, **options)
    for pieces in (
        [call.function.arguments for call in calls],
        [getattr(each.delta, "partial_json", "") for each in events if each.type == "content_block_delta"],
        [each.delta for each in items if each.type == "response.function_call_arguments.delta"],
    ):
        assert "".join(pieces) == '{"city": "Os'


@both_ways
def test_anthropics_tool_runner(server, stream):
    """Its later turns send only the new messages, until it learns that threads are not stored."""
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str, days: int) -> str:
        """Get the current weather in a city."""
        asked.append((city, days))
        return "[[plan]]" if len(asked) < 3 else "[[count]]"

    runner = server.anthropic.beta.messages.tool_runner(
        model="any", messages=PLAN, tools=[get_weather], max_tokens=50, stream=stream, **THINK
    )
    last = runner.until_done()
    assert (asked, last.content[0].text) == ([("Oslo", 2)] * 3, "one two three four five")
    assert last.usage.cache_read_input_tokens > 300  # so the server had the whole history


@both_ways
def test_reasoning_that_is_not_shown_still_comes_back(server, stream):
    def next_prompt(display):
        thinking = {"type": "adaptive", "display": display}
        blocks = server.message(PLAN, stream, thinking=thinking).content
        history = [*PLAN, {"role": "assistant", "content": [block.to_dict() for block in blocks]}, *COUNT]
        return blocks[0].thinking, server.anthropic.messages.count_tokens(model="any", messages=history)

    (hidden, first), (shown, second) = next_prompt("omitted"), next_prompt("summarized")
    assert (hidden, shown, first) == ("", "It is; so.", second)


@both_ways
def test_the_responses_tool_loop(server, stream):
    options = {"tools": [*RESPONSES_TOOLS, {"type": "web_search"}], "instructions": "Be brief."}
    asked = server.respond("[[plan]]", stream, **options)
    reasoning, _, call = asked.output
    assert (reasoning.content[0].text, asked.output_text) == ("It is; so.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo", "days": 2})
    assert asked.status == "completed" and 0 < asked.usage.output_tokens_details.reasoning_tokens < 5

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "[[count]]"}
    references = [{"type": "item_reference", "id": item.id} for item in asked.output]
    replies = [
        server.respond([*PLAN, *(item.to_dict() for item in asked.output), result], stream, **options),
        server.respond([result], stream, previous_response_id=asked.id, **options),
        server.respond([*PLAN, *references, result], stream, **options),
    ]
    assert {reply.output_text for reply in replies} == {"one two three four five"}
    history = [
        {"role": "system", "content": "Be brief."},
        *PLAN,
        server.chat(PLAN, False, tools=OPENAI_TOOLS).choices[0].message,
        {"role": "tool", "tool_call_id": call.call_id, "content": "[[count]]"},
    ]
    same = server.chat(history, False, tools=OPENAI_TOOLS)
    assert {reply.usage.input_tokens for reply in replies} == {same.usage.prompt_tokens} == {cached(same) + 1}


def test_a_response_is_stored_unless_its_request_says_not(server):
    responses = server.openai.responses
    kept, unkept = (server.respond("[[count]]", False, store=store) for store in (True, False))
    assert responses.retrieve(kept.id) == kept
    assert (
        responses.input_tokens.count(model="any", input="[[count]]").input_tokens == kept.usage.input_tokens
    )
    responses.delete(kept.id)
    for each in (kept, unkept):
        with pytest.raises(openai.BadRequestError, match="not found"):
            server.respond("[[count]]", False, previous_response_id=each.id)


@both_ways
def test_a_response_with_a_schema_a_limit_or_logprobs(server, stream):
    schema = {
        "type": "object",
        "properties": {"ok": {"const": 1}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    text = {"format": {"type": "json_schema", "name": "s", "schema": schema, "strict": True}}
    fitted = server.respond(
        "[[count]]", stream, text=text, reasoning={"effort": "none"}, max_output_tokens=200
    )
    assert json.loads(fitted.output_text) == {"ok": 1}
    cut = server.respond("[[count]]", stream, max_output_tokens=2, include=["message.output_text.logprobs"])
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [each.token for each in cut.output[0].content[0].logprobs] == ["one", " two"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_echo_ends_with_the_generated_token_even_if_it_is_the_end_token(server, model):
    cues, pieces = script_ids(SCRIPTS)
    options = {"model": "any", "prompt": [cues["count"], *pieces["count"]], "echo": True, "logprobs": 1}
    (choice,) = server.lenient_openai.completions.create(max_tokens=1, **options).choices
    assert choice.text == "[[count]]one two three four five"
    assert choice.logprobs.tokens[-2:] == [" five", "<|im_end|>"]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_a_later_turn_reuses_the_prefix_and_answers_as_from_cold(server):
    def turn(*messages):
        return server.chat([*user("Earlier. " * 30), *messages, *COUNT], False, logprobs=True)

    cold = turn()
    later = [{"role": "assistant", "content": "Yes."}, {"role": "system", "content": "Be brief."}]
    assert cached(cold) < 10 and cached(turn(*later)) > 256  # so the system message stayed in its place
    warm = turn()
    assert cached(warm) >= 256 and warm.choices == cold.choices


def test_a_clients_header_line_does_not_defeat_the_cache(server):
    def system(value):
        return [f"x-anthropic-billing-header: cc_version=2.1; cch={value};", "Rules. " * 40]

    blocks = [[{"type": "text", "text": text} for text in system(value)] for value in ("0a1b2", "f9e8d")]
    cold, warm = (server.message(COUNT, True, system=each).usage for each in blocks)
    assert cold.input_tokens > 256 and warm.input_tokens == 1
    messages = [{"role": "system", "content": "\n".join(system("77777"))}, *COUNT]
    assert cached(server.chat(messages, False)) == warm.cache_read_input_tokens


def test_the_log_shows_where_a_prompt_leaves_an_earlier_one(server, capsys):
    first, second = (
        server.chat([*user(f"{'List the planets. ' * 8}Ticket {t}"), *COUNT], False) for t in "AB"
    )
    assert cached(first) < 10 and cached(second) > 128
    assert "Ticket ' it has 'B<|im_end|>" in capsys.readouterr().err
