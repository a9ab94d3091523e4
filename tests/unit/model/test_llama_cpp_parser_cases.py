"""llama.cpp's own cases for each template, read from its test-chat.cpp.

Left out are those that continue a message, that keep the reasoning in the content, that are cut off, or that
put a schema's JSON in a code block, which our grammars never allow. White space at the ends of reasoning and
content is not compared, since llama.cpp's own varies by family.
"""

import functools
import json
import re

import pytest
from chat_formats import byte_tokenizer, parsed
from published import llama_cpp_files, template

from strata.model.text.template import Conversation

TEMPLATES = [
    *("Qwen3.5-4B", "Qwen3-Coder", "Qwen-QwQ-32B", "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use"),
    *("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0", "openai-gpt-oss-120b"),
    *("GLM-4.6", "GLM-4.7-Flash", "MiniMax-M2", "google-gemma-4-31B-it", "Kimi-K2-Thinking"),
    *(f"deepseek-ai-DeepSeek-{release}" for release in ("V3.1", "V3.2", "V4")),
]
_TOKEN = re.compile(r'R"(\w*)\((.*?)\)\1"|("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/|(\w+|[(){},;])', re.DOTALL)
_HELLO, _THINKING, _CALL = "Hello, world!\nWhat's up?", "I'm\nthinking", [("special_function", '{"arg1": 1}')]
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
# What its named messages and its functions for making them stand for: reasoning, content and calls.
_MESSAGES = {
    "message_assist": lambda: ("", _HELLO, []),
    "message_assist_thoughts": lambda: (_THINKING, _HELLO, []),
    "message_assist_call": lambda: ("", "", _CALL),
    "message_assist_call_thoughts": lambda: (_THINKING, "", _CALL),
    "message_assist_call_content": lambda: ("", _HELLO, _CALL),
    "simple_assist_msg": lambda content, reasoning="", *call: (reasoning, content, [call] * bool(call)),
    "message_with_tool_calls": lambda *call: ("", "", [call]),
    "message_with_content_and_tool_call": lambda content, *call: ("", content, [call]),
    "message_with_reasoning_and_tool_call": lambda reasoning, *call: (reasoning, "", [call]),
    "message_with_tool_calls_and_reasoning": lambda name, given, reasoning: (reasoning, "", [(name, given)]),
    "message_with_reasoning_content_and_multiple_tool_calls": lambda *parts: parts,
}


class Word(str):
    """A name in the C++ source, as opposed to a string."""


def tree(source):
    """Words and strings, nested by brackets."""
    stack, after_string = [[]], False
    for token in _TOKEN.finditer(source):
        raw, quoted, other = token.group(2, 3, 4)
        if raw is not None or quoted:
            text = raw if raw is not None else json.loads(quoted.replace("\\'", "'"), strict=False)
            stack[-1].append(stack[-1].pop() + text if after_string else text)
        elif other in ("(", "{"):
            stack.append([])
        elif other in (")", "}") and len(stack) > 1:
            stack[-2].append(stack.pop())
        elif other and other != ",":
            stack[-1].append(Word(other))
        after_string = after_string if other is None and token[0][0] == "/" else other is None
    return stack[0]


@functools.cache
def source():
    return (llama_cpp_files() / "tests/test-chat.cpp").read_text(encoding="utf-8")


@functools.cache
def named_tool(name):
    return tree(re.search(rf"common_chat_tool {name}\s*=?\s*(\{{.*?\}};)", source(), re.DOTALL)[1])[0]


def cases(name):
    """Each case's chain of calls, as a dict from the method's name to its arguments."""
    for section in source().split("peg_tester(")[1:]:
        if section.startswith(f'"models/templates/{name}.jinja"'):
            for chain in re.findall(r"^\s*tst\.(test\(.*?\brun\(\);)", section, re.DOTALL | re.MULTILINE):
                items = tree(chain)
                yield dict(zip(items[:-1:2], items[1::2], strict=True))


def expectation(case):
    if "expect" not in case:
        texts = (case.get(f"expect_{part}", [""])[0] for part in ("reasoning", "content"))
        return *texts, case.get("expect_tool_calls", [[]])[0]
    message, *arguments = case["expect"]
    return _MESSAGES[message](*(arguments[0] if arguments else ()))


@pytest.mark.parametrize("name", TEMPLATES)
def test_its_cases_for_a_template(name):
    tokenizer, checked = byte_tokenizer(template(name)), 0
    for case in cases(name):
        reasoning, content, calls = expectation(case)
        keeps_markup = tokenizer.format.reasoning_start in content + reasoning
        (text,) = case["test"]
        is_fenced = "json_schema" in case and "```" in text
        if case.keys() & {"continue_final_message", "is_partial"} or keeps_markup or is_fenced:
            continue
        tools = [named_tool(each) if isinstance(each, Word) else each for each in case.get("tools", [[]])[0]]
        schemas = {tool[0]: json.loads(tool[2]) for tool in tools}
        chat = Conversation(
            [{"role": "user", "content": "Hi"}], [_TOOL], thinking=case.get("enable_thinking") != ["false"]
        )
        options = {"reasoning": tokenizer.render(chat)[1]}
        found = parsed(tokenizer.format, [bytes([byte]) for byte in text.encode()], schemas, **options)
        expected = (reasoning.strip(), content.strip(), [(call[0], json.loads(call[1])) for call in calls])
        assert (found[0].strip(), found[1].strip(), found[2]) == expected, text
        checked += 1
    assert checked
