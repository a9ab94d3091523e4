"""Answers as each family's models write them, and a parser that is fed in any chunks."""

import json
from pathlib import Path
from types import SimpleNamespace

from gguf.vocab import bytes_to_unicode

from strata.model.text.chat import ParserOptions, join_deltas
from strata.model.text.formats import FORMATS, format_of
from strata.model.text.parser import Parser
from strata.model.text.schemas import parameter_types
from strata.model.text.tokenizer import Tokenizer

BY_NAME = {each.name: each for each in reversed(FORMATS)}
DSML = "\uff5cDSML\uff5c"


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _json(name, arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def _token(words):
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


def _tags(pattern, arguments):
    flags = {key: str(isinstance(value, str)).lower() for key, value in arguments.items()}
    return "".join(pattern.format(key, _bare(value), flags[key]) for key, value in arguments.items())


# For each format: what opens the calls, one call, what parts two, and what closes them.
_CALLS = {
    "qwen-json": ("", lambda n, a: f"<tool_call>\n{_json(n, a)}\n</tool_call>", "\n", ""),
    "qwen-xml": (
        "",
        lambda n, a: (
            f"<tool_call>\n<function={n}>\n"
            + _tags("<parameter={}>\n{}\n</parameter>\n", a)
            + "</function>\n</tool_call>"
        ),
        "\n",
        "",
    ),
    "granite": ("<|tool_call|>[", _json, ", ", "]"),
    "glm": (
        "",
        lambda n, a: (
            f"<tool_call>{n}{_tags('<arg_key>{}</arg_key><arg_value>{}</arg_value>', a)}</tool_call>"
        ),
        "",
        "",
    ),
    "minimax": (
        "<minimax:tool_call>\n",
        lambda n, a: (
            f'<invoke name="{n}">\n' + _tags('<parameter name="{}">{}</parameter>\n', a) + "</invoke>"
        ),
        "\n",
        "\n</minimax:tool_call>",
    ),
    "deepseek": (
        f"<{DSML}function_calls>\n",
        lambda n, a: (
            f'<{DSML}invoke name="{n}">\n'
            + _tags(f'<{DSML}parameter name="{{0}}" string="{{2}}">{{1}}</{DSML}parameter>\n', a)
            + f"</{DSML}invoke>"
        ),
        "\n",
        f"\n</{DSML}function_calls>",
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        lambda n, a: (
            f"<|tool_call_begin|>functions.{n}:0<|tool_call_argument_begin|>{_bare(a)}<|tool_call_end|>"
        ),
        "",
        "<|tool_calls_section_end|>",
    ),
    "deepseek-v3.1": (
        _token("calls begin"),
        lambda n, a: _token("call begin") + n + _token("sep") + _bare(a) + _token("call end"),
        "",
        _token("calls end"),
    ),
    "deepseek-v3": (
        _token("calls begin"),
        lambda n, a: (
            f"{_token('call begin')}function{_token('sep')}{n}\n```json\n{_bare(a)}\n```{_token('call end')}"
        ),
        "\n",
        _token("calls end"),
    ),
    "gemma": ("", lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>", "", ""),
}


def written(name, reasoning="", content="", calls=()):
    """An answer in the named format. A call is a tool's name and its arguments."""
    if name == "harmony":
        messages = [f"<|channel|>analysis<|message|>{reasoning}"] * bool(reasoning)
        messages += [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"] * bool(content)
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        messages += [header.format(tool) + _bare(arguments) for tool, arguments in calls]
        return "<|end|><|start|>assistant".join(messages)
    opening, write, between, closing = _CALLS[name]
    thinking = "<|channel>thought\n{}<channel|>" if name == "gemma" else "<think>\n{}\n</think>\n\n"
    text = thinking.format(reasoning) * bool(reasoning) + content
    return text + (opening + between.join(write(*call) for call in calls) + closing) * bool(calls)


def parser_for(name, schemas, stops=(), reasoning="optional", **options):
    tools = {tool: parameter_types(schema) for tool, schema in schemas.items()}
    return Parser(BY_NAME.get(name, name), ParserOptions(reasoning=reasoning, tools=tools, **options), stops)


def parsed(name, chunks, schemas, cut_off=False, **options):
    """The reasoning, the content, and each call's name and arguments, which are text if not JSON."""
    parser = parser_for(name, schemas, **options)
    deltas = [delta for chunk in chunks for delta in parser.push(chunk)] + parser.finish(cut_off)
    reasoning, content, calls = join_deltas(deltas)
    return reasoning, content, [(call.name, _decoded(call.arguments)) for call in calls]


def _decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def byte_tokenizer(template, controls=()):
    """A token for each byte, and for each marker and end token of the template's format."""
    chat_format = format_of(template)
    markers = (*chat_format.plain_markers, *chat_format.control_markers, *chat_format.end_tokens)
    added = list(dict.fromkeys(["<|endoftext|>", "<bos>", *markers, *chat_format.turn_openers, *controls]))
    metadata = {
        "tokenizer.chat_template": template,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*added, *bytes_to_unicode().values()],
        "tokenizer.ggml.token_type": [3] * len(added) + [1] * 256,
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
    }
    return tokenizer_of(metadata)


def tokenizer_of(metadata):
    return Tokenizer(SimpleNamespace(paths=[Path("model.gguf")], metadata=metadata))
