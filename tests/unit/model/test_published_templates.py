"""The templates that each family has published: they render as transformers has it, and teach our formats."""

import functools
import json
import re
from datetime import date
from pathlib import Path

import pytest
from chat_formats import byte_tokenizer, parsed
from published import template

from strata.model.convert import checkpoint_tokenizer
from strata.model.text.chat import Tool
from strata.model.text.grammar import Constraint
from strata.model.text.matcher import GrammarCompiler
from strata.model.text.template import Conversation

# Each template's format, and where it leaves the reasoning when thinking is on.
TEMPLATES = {
    "Qwen-Qwen3-0.6B": ("qwen-json", "optional"),
    "trl/qwen3_thinking_2507": ("qwen-json", "open"),
    "Qwen3-Coder": ("qwen-xml", "off"),
    "Qwen3.5-4B": ("qwen-xml", "open"),
    "trl/qwen3_6": ("qwen-xml", "open"),
    "trl/qwen3_8": ("qwen-xml", "open"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "optional"),
    "ibm-granite-granite-4.0": ("qwen-json", "off"),
    "openai-gpt-oss-120b": ("harmony", "optional"),
    "trl/gptoss": ("harmony", "optional"),
    "GLM-4.6": ("glm", "optional"),
    "trl/glm4moe": ("glm", "optional"),
    "GLM-4.7-Flash": ("glm", "open"),
    "trl/glm5_3_flash": ("glm", "open"),
    "MiniMax-M2": ("minimax", "open"),
    "google-gemma-4-31B-it": ("gemma", "optional"),
    "trl/gemma4_v10": ("gemma", "optional"),
    "Kimi-K2-Thinking": ("kimi", "optional"),
    "Kimi-K2-Instruct": ("kimi", "off"),
    "trl/deepseekv3": ("deepseek-v3", "open"),
    "trl/deepseekv3_v6": ("deepseek-v3.1", "open"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", "open"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek", "open"),
    "deepseek-ai-DeepSeek-V4": ("deepseek", "open"),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("deepseek", "open"),
    "trl/deepseekv4_1_flash": ("deepseek", "open"),
}
OWN_V4 = Path(checkpoint_tokenizer.__file__).with_name("deepseek_v4.jinja")
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "lines": {"type": "array", "items": {"type": "integer"}}},
    "required": ["code"],
}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": SCHEMA}}]
ARGUMENTS = {"code": '  print("<é>")\n12', "lines": [1, 2]}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
every_template = pytest.mark.parametrize("name", TEMPLATES)


@functools.cache
def tokenizer_for(name):
    return byte_tokenizer(OWN_V4.read_text(encoding="utf-8") if name == "own-v4" else template(name))


def call(number, arguments=ARGUMENTS):
    return {"id": f"c{number}", "type": "function", "function": {"name": "run", "arguments": arguments}}


def history(*calls, **fields):
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": f"result {each['id']}"} for each in calls
    ]
    return [*ASKED, {"role": "assistant", "content": "", "tool_calls": list(calls), **fields}, *results]


def rendered(name, messages, **options):
    tokenizer = tokenizer_for(name)
    pieces, reasoning = tokenizer.render(Conversation(messages, **options))
    return "".join(each if isinstance(each, str) else tokenizer.piece(each) for each in pieces), reasoning


@every_template
def test_it_renders_as_transformers_does(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    turns = [*ASKED, {"role": "assistant", "content": "Gone."}, {"role": "user", "content": "Again."}]
    # Where a template leaves out past calls or the tools, or only llama.cpp runs it, we write more.
    kind = TEMPLATES[name][0]
    cases = [(ASKED[1:], []), (turns, [] if kind.startswith("deepseek-v3") else TOOLS)]
    if kind not in ("granite", "kimi", "deepseek-v3", "deepseek-v3.1"):
        cases.append((history(call(1)), TOOLS))
    source = template(name).replace("| from_json", "")  # a filter of llama.cpp's, for arguments in text
    for messages, tools in cases:
        names = {"bos_token": "<bos>", "eos_token": "<|endoftext|>"}
        names |= {"enable_thinking": True, "thinking": True}
        ((expected,), _) = render_jinja_template(
            [messages], tools or None, chat_template=source, add_generation_prompt=True, **names
        )
        assert rendered(name, messages, tools=tools, thinking=True, today=date.today())[0] == expected


@every_template
def test_its_format_and_its_reasoning_are_recognized(name):
    assert (tokenizer_for(name).format.name, rendered(name, ASKED, thinking=True)[1]) == TEMPLATES[name]
    assert rendered(name, ASKED, thinking=False)[1] in ("off", "optional")
    prompt, reasoning = rendered(name, ASKED, answer_start="Well,")
    assert prompt.endswith("Well,") and reasoning == "off"


@every_template
def test_the_calls_that_it_writes_are_parsed_and_allowed(name):
    tokenizer = tokenizer_for(name)
    chat_format, is_harmony = tokenizer.format, TEMPLATES[name][0] == "harmony"
    calls = [call(1, json.dumps(ARGUMENTS)), call(2, {"code": "12"})][: 1 if is_harmony else 2]
    prompt = rendered(name, history(*calls), tools=TOOLS)[0]
    turn = prompt[prompt.index("Go.") :]
    start = min(turn.index(each) for each in chat_format.call_openers if each in turn) - is_harmony
    ends = (*chat_format.end_tokens, "<|im_end|>", "<|end_of_text|>")
    text = turn[start : min(turn.index(each, start) for each in ends if each in turn[start:])].rstrip()

    tools = [Tool("run", schema=SCHEMA, strict=True)]
    reasoning = "optional" if is_harmony else "off"
    grammar = chat_format.grammar(Constraint(tools, must_call=True), reasoning)
    matcher = GrammarCompiler(tokenizer, 8 << 20).compile(grammar).result()
    assert matcher.consume_tokens(tokenizer.encode_answer(text)) and matcher.is_accepting(), text
    expected = [("run", ARGUMENTS), ("run", {"code": "12"})][: len(calls)]
    for enforced in (False, True):
        assert parsed(chat_format, [text.encode()], {"run": SCHEMA}, enforced=enforced) == ("", "", expected)


@every_template
def test_nothing_of_an_agents_history_is_lost(name):
    messages = history(
        call(1), call(2, {"code": "second"}), content="One moment.", reasoning_content="I wonder."
    )
    messages[1:1] = [{"role": "developer", "content": "Be kind."}]
    undescribed = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
    prompt = rendered(name, messages, tools=undescribed, thinking=True)[0]
    reasons = TEMPLATES[name][1] != "off" and TEMPLATES[name][0] not in (
        "granite",
        "deepseek-v3",
        "deepseek-v3.1",
    )
    for text in ("One moment.", "second", "result c1", "result c2", *["I wonder."] * reasons):
        assert text in prompt
    assert "lines" in prompt[: prompt.index("Go.")]  # so the tool is described
    assert "user" not in prompt[: prompt.index("Be kind.")][-20:].lower()


@every_template
def test_it_takes_any_parameter(name):
    choices = [{"enum": [1, 2], "default": 1}, {"oneOf": [{"type": "null"}], "default": None}, {}, True]
    schemas = [{"properties": {"odd_one": each}} for each in choices]
    for schema in schemas:
        tools = [{"type": "function", "function": {"name": "run", "parameters": schema}}]
        assert "odd_one" in rendered(name, ASKED, tools=tools)[0]


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("trl/qwen3_8", {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        ("openai-gpt-oss-120b", {"none": "low", "low": "low", "medium": "medium", "xhigh": "high"}),
        ("trl/glm5_3_flash", {"low": "low", "medium": "high", "high": "high", "xhigh": "max"}),
        ("deepseek-ai-DeepSeek-V4", {"low": None, "high": None, "max": "max"}),
        ("trl/deepseekv4_1_flash", {"minimal": "low", "high": "high", "xhigh": "max", "unknown": None}),
        ("Qwen3-Coder", {"high": None}),
    ],
)
def test_an_effort_becomes_the_templates_nearest_level(name, levels):
    for effort, level in levels.items():
        variables = {"enable_thinking": True} | ({"reasoning_effort": level} if level else {})
        assert rendered(name, ASKED, effort=effort) == rendered(name, ASKED, variables=variables), effort
    assert len({rendered(name, ASKED, effort=effort) for effort in levels}) >= len(
        set(levels.values()) - {None}
    )


@pytest.mark.parametrize("thinking", [True, False])
def test_a_conversion_of_deepseek_v4_chats_as_the_published_template_does(thinking):
    """Only the words that describe the tools differ."""
    more = [{"role": "assistant", "content": "Done.", "reasoning_content": "So."}, *ASKED[1:] * 2]
    used = history(call(1), call(2, {}), content="Wait.", reasoning_content="Hm.")
    for messages, tools in ((ASKED[1:], []), (ASKED + more, []), (used + more, []), (used, TOOLS)):
        ours, theirs = (
            re.sub(r"(?s)(?<=## Tools).*?(?=### Av)|\nYou MUST strictly follow.*?\n", "", prompt)
            for name in ("own-v4", "deepseek-ai-DeepSeek-V4")
            for prompt, _ in [rendered(name, messages, tools=tools, thinking=thinking)]
        )
        assert ours == theirs
    assert tokenizer_for("own-v4").format is tokenizer_for("deepseek-ai-DeepSeek-V4").format
