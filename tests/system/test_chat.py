"""Chats through a real engine, whose model recites the script that the last message names."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from running import bits, strata, write_rows
from scripted_model import script_ids, write_reciter
from tiny_models import FEW_EXPERTS, TURN_END

from strata.pipeline import Engine, InputError, Request, Tool
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, open_job

CONTEXT = 512
CALL = b"<tool_call>\n<function=sh>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>"
SCRIPTS = {
    "whole": [b"\n", b"<think>", b"a STOP b", b"</think>", b"\n\nYes", b" STOP no"],
    "unclosed": [b" <think>", b"Hm."],
    "call": [b"<think>Look.\n", CALL[:40], CALL[40:]],
    "fill": [b"<|unused|>", b"middle"],
}
CUES, SCRIPT_IDS = script_ids(SCRIPTS)
TEMPLATE = (
    "{# <think> <tool_call> <function= #}{{ tools | tojson(indent=4) if tools }}"
    "{% if endless %}{% for a in range(9**5) %}{% for b in range(9**5) %}{% endfor %}{% endfor %}{% endif %}"
    "{% if repeats %}{{ 'x' * repeats }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.reasoning_content }}|{{ m.content }}{% endfor %}"
)
SHELL = Tool("sh", schema={"properties": {"cmd": {"type": "string"}}})


def asking(script, **fields):
    return Request(messages=[{"role": "user", "content": f"[[{script}]]"}], **fields)


@pytest.fixture(scope="module")
def engine(tiny_gguf, tmp_path_factory):
    """Nothing of sampling is configured, and the file asks for a temperature at which scripts still hold."""
    metadata = {
        "tokenizer.chat_template": TEMPLATE,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 1,
    }
    path = tmp_path_factory.mktemp("reciter") / "reciter.gguf"
    names = {297: "<|fim_prefix|>", 298: "<|fim_suffix|>", CUES["fill"]: "<|fim_middle|>"}
    model = write_reciter(tiny_gguf("qwen3moe", **FEW_EXPERTS), path, SCRIPTS, metadata, controls=names)
    with Engine(overrides={"model.source": str(model), "model.context": CONTEXT, "device": []}) as engine:
        yield engine


def test_sampling_comes_from_the_request_else_from_the_model(engine):
    assert "temperature 0.5, top_p 0.95, top_k 1" in engine.health().description
    assert engine.health().description.endswith("from the model file")
    assert engine.generate("[[whole]]").seed != engine.generate("[[whole]]").seed
    assert engine.generate("[[whole]]", temperature=0).seed is None
    free = {"top_k": 0, "top_p": 1, "temperature": 50, "max_tokens": 9}
    drawn = engine.generate("[[whole]]", **free)
    assert engine.generate("[[whole]]", seed=drawn.seed, **free).tokens == drawn.tokens
    assert drawn.tokens[:6] != SCRIPT_IDS["whole"]


def test_only_raw_prompts_have_a_default_limit(engine):
    assert len(engine.generate("[[whole]]", raw=True, ignore_eos=True).tokens) == 256
    usage = engine.generate("[[whole]]", ignore_eos=True).usage
    assert usage.prompt_tokens + usage.completion_tokens == CONTEXT


def test_reasoning_is_apart_and_no_stop_string_ends_it(engine):
    stream = engine.stream("[[whole]]", stop="STOP")
    deltas = [(delta.kind, delta.text) for delta in stream.deltas()]
    assert deltas == [("reasoning", "a STOP b"), ("content", "Yes"), ("content", " ")]
    result = engine.generate("[[whole]]", stop="STOP")
    assert (result.reasoning, result.text, result.stop, result.reasoning_tokens) == (
        "a STOP b",
        "Yes ",
        "STOP",
        3,
    )
    assert "".join(engine.stream("[[whole]]")) == "Yes STOP no"


def test_a_results_message_goes_back_with_its_reasoning_apart(engine):
    history = [engine.generate("[[whole]]").message]
    pieces = engine.tokenize(Request(messages=history), pieces=True).result().pieces
    assert b"".join(pieces) == b"<|im_start|>a STOP b|Yes STOP no"


def test_an_end_token_in_the_reasoning_closes_it_and_the_model_answers(engine):
    result = engine.generate("[[unclosed]]", logprobs=0)
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "Yes STOP no", "stop")
    assert result.tokens == [*SCRIPT_IDS["unclosed"], *SCRIPT_IDS["whole"][3:], TURN_END]
    assert [each.token for each in result.logprobs] == result.tokens


def test_a_call_ends_reasoning_that_was_never_closed(engine):
    result = engine.generate(asking("call", tools=[SHELL]))
    (call,) = result.tool_calls
    assert (result.reasoning, result.text, call.name) == ("Look.", "", "sh")
    assert json.loads(call.arguments) == {"cmd": "ls"}


def test_tool_choice_none_keeps_the_prompt(engine):
    first = engine.generate(asking("whole", tools=[SHELL]))
    again = engine.generate(asking("whole", tools=[SHELL], tool_choice="none"), max_tokens=1)
    assert again.usage.prompt_tokens == first.usage.prompt_tokens == again.usage.cached_tokens + 1


def test_a_suffix_has_the_middle_filled_in(engine):
    request = Request(prompt="a<|im_end|>", suffix="b")
    assert engine.generate(request).text == "<|unused|>middle"
    tokenized = engine.tokenize(request, pieces=True).result()
    assert b"".join(tokenized.pieces) == b"<|fim_prefix|>a<|im_end|><|fim_suffix|>b<|fim_middle|>"
    assert TURN_END not in tokenized.tokens


def test_a_format_of_control_tokens_and_sampling_from_the_config(tiny_gguf, tmp_path):
    scripts = {"go": [b"<|channel|>", b"analysis", b"<|message|>", b"Hm."]}
    (channel, _, message, _), controls = script_ids(scripts)[1]["go"], {297: "<|start|>", 298: "<|end|>"}
    controls |= {channel: "<|channel|>", message: "<|message|>"}
    metadata = {"tokenizer.chat_template": "{# <|channel|>analysis<|message|> #}{{ messages[0].content }}"}
    source = tiny_gguf("qwen3moe", **FEW_EXPERTS)
    model = write_reciter(source, tmp_path / "harmony.gguf", scripts, metadata, controls)
    with Engine(overrides={"model.source": str(model), "device": [], "sampling.top_k": 1}) as engine:
        assert engine.health().description.endswith("from the model's family and the config")
        # The end token comes inside the reasoning, so the router opens the final channel.
        result = engine.generate("[[go]]")
        assert (result.reasoning, result.text, result.tokens.count(channel)) == ("Hm.", "Hm.", 2)
        assert engine.generate("[[go]]", raw=True).text == "analysisHm."


def nested(depth, leaf):
    return {"properties": {"a": nested(depth - 2, leaf)}} if depth > 0 else leaf


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"tools": [Tool("deep", schema=nested(90, {"enum": [0] * 190_000}))]}, "context_length_exceeded"),
        ({"template_variables": {"repeats": 10**7}}, "context_length_exceeded"),
        ({"template_variables": {"repeats": 10**10}}, "template_limit"),
        ({"schema": nested(102, {})}, "invalid_input"),
        ({"answer_start": "x" * (64 << 20)}, "request_too_large"),
    ],
    ids=["indented schema", "long prompt", "huge string", "depth", "size"],
)
def test_a_request_past_a_limit_fails_alone(engine, fields, code):
    router = psutil.Process(engine.health().pids["router"])
    before = router.memory_info().rss
    with pytest.raises(InputError) as refusal:
        engine.generate(asking("whole", **fields))
    assert refusal.value.code == code
    assert engine.generate("[[whole]]").text == "Yes STOP no"
    assert router.memory_info().rss < before + (50 << 20)


def test_endless_templates_stall_nobody_and_end_with_their_requests(engine):
    endless = asking("whole", template_variables={"endless": True})
    stream = engine.stream(endless)
    with engine.together(), ThreadPoolExecutor(1) as other_thread:
        future = engine.submit(endless)
        assert other_thread.submit(engine.submit, "[[whole]]").result().result(60).text == "Yes STOP no"
    assert engine.generate("[[whole]]").text == "Yes STOP no"
    router = psutil.Process(engine.health().pids["router"])
    assert not future.done() and len(router.children()) == 3
    future.cancel()
    stream.close()
    assert stream.result.finish_reason == "cancelled"
    assert len(router.children()) == 1


def test_a_job_and_one_prompt_keep_the_reasoning_apart(engine, tmp_path):
    tools = [{"name": SHELL.name, "parameters": SHELL.schema}]
    prompts = write_rows(
        tmp_path / "in", [{"prompt": "[[whole]]", "stop": "STOP"}, {"prompt": "[[call]]", "tools": tools}]
    )
    with open_source(prompts) as source, open_job(engine.config, source, tmp_path / "out") as job:
        job.run(Runner.of(engine))
    whole, call = map(bits(tmp_path / "out").get, (1, 2))
    assert (whole["reasoning"], whole["text"]) == ("a STOP b", "Yes ")
    assert (call["reasoning"], call["tool_calls"]) == ("Look.", [{"name": "sh", "arguments": {"cmd": "ls"}}])
    done = strata(
        "run", engine.config.model.source, "--prompt", "[[whole]]", "--set", "device=[]", cwd=tmp_path
    )
    assert done.stdout == "Yes STOP no\n" and "a STOP b" in done.stderr
