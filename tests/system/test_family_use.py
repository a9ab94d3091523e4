"""Each newer family, with its published template, in a batch job, the inspectors and the three chat APIs.

The weights are random, so whatever is well-formed in an answer comes from the grammar.
"""

import json

import pytest
import tomli_w
from chat_formats import byte_tokenizer
from published import template
from running import read_rows, set_options, settings, strata, write_rows
from serving import serving, user
from tiny_models import VOCABULARY, rewrite
from topologies import devices
from typer.testing import CliRunner

from strata.model.text.tokenizer import STOP_IDS_KEY
from strata.tools.cli import build_app

HELPED, STAGED = ("primary 20%", "helper 20%", "peer 20%"), ("stage 30%", "primary 30%")
FAMILIES = {  # a template, the roles that test_family_bits.py leaves out, and the parts of its state hash
    "glm4moe": ("trl/glm4moe", HELPED, {"kv"}),
    "minimax-m2": ("MiniMax-M2", (*STAGED, "helper 20%"), {"kv"}),
    "gpt-oss": ("openai-gpt-oss-120b", (*STAGED, "peer 20%"), {"kv"}),
    "gemma4": ("google-gemma-4-31B-it", HELPED, {"kv"}),
    "deepseek2": ("GLM-4.7-Flash", HELPED, {"kv"}),
    "glm5-next": ("trl/glm5_3_flash", HELPED, {"kv", "delta_rule", "indexer"}),
    "deepseek4": ("deepseek-ai-DeepSeek-V4", HELPED, {"kv", "compressed", "indexer"}),
}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["kelvin"]}, "exact": {"const": True}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}
ARGUMENTS, TOOL = {"unit": "kelvin", "exact": True}, {"name": "convert", "strict": True}
TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]


def with_template(source, target, name):
    metadata = dict(byte_tokenizer(template(name)).metadata)
    padding = [f"<{n}>" for n in range(len(metadata["tokenizer.ggml.tokens"]), VOCABULARY - 1)]
    metadata["tokenizer.ggml.tokens"] += [*padding, "ĠĠ"]
    metadata["tokenizer.ggml.token_type"] += [3] * len(padding) + [1]
    return rewrite(source, target, metadata | {"tokenizer.ggml.merges": ["Ġ Ġ"], STOP_IDS_KEY: None})


def inspect(*arguments):
    done = CliRunner().invoke(build_app("inspect"), ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.slow
@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_job_and_each_api_get_a_forced_call(architecture, tiny_gguf, tmp_path):
    name, roles, parts = FAMILIES[architecture]
    model = with_template(tiny_gguf(architecture, "Q8_0"), tmp_path / "model.gguf", name)
    common = {"model__context": 4096, "model__kv": "int8", "job__state_hash": True, "cpu__threads": 1}
    overrides = settings(model, sampling__max_tokens=400, **common)
    if architecture == "gpt-oss":  # it must choose the channel commentary, or it would reason without end
        overrides[f"sampling.logit_bias.{byte_tokenizer(template(name)).token_named('c')}"] = 100
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}

    with serving(overrides) as server:
        choice = server.chat(user("Go."), True, reasoning_effort="none", max_tokens=400, **asked).choices[0]
        call = choice.message.tool_calls[0]
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)

        asked["tools"] = [TOOL | {"type": "function", "parameters": SCHEMA}]
        response = server.respond("Go.", True, reasoning={"effort": "none"}, max_output_tokens=400, **asked)
        assert json.loads(response.output[-1].arguments) == ARGUMENTS

        forced = {"type": "any", "disable_parallel_tool_use": True}
        options = {"tools": [TOOL | {"input_schema": SCHEMA}], "tool_choice": forced}
        first = server.message(user("Go."), True, 400, **options)
        assert first.content[-1].input == ARGUMENTS
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Done."}
        history = [*user("Go."), {"role": "assistant", "content": first.content}, *user([result])]
        second = server.message(history, False, 400, **options)
        assert second.content[-1].input == ARGUMENTS
        assert second.usage.cache_read_input_tokens > first.usage.input_tokens

        expected = server.engine.generate("Go on.", max_tokens=20, ignore_eos=True)

    write_rows(tmp_path / "in", [{"prompt": "Go on.", "max_tokens": 20, "ignore_eos": True}])
    (tmp_path / "strata.toml").write_text(tomli_w.dumps({"version": 1} | devices("cpu", *roles)))
    del overrides["device"]
    options = set_options(overrides | {"memory.experts": "50%", "job.slots": 2})
    done = strata("run", "--prompts", "in", "--output", "out", "--report", "report", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = read_rows((tmp_path / "out").read_text())
    assert (row["tokens"], row["state_hash"]) == (expected.tokens, expected.state_hash)
    assert set(row["state_hash"]) == parts

    assert row["state_hash"]["kv"] in inspect("hashes", tmp_path / "out")
    assert architecture in inspect("model", model)
    assert "control" in inspect("tokens", model, "Go.", "--chat")
    assert "At other cache sizes" in inspect("lookups", tmp_path / "report")
    assert "primary" in inspect("timeline", tmp_path / "report")
