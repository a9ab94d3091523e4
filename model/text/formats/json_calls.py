"""Calls of the form {"name": ..., "arguments": {...}}, alone or in a list."""

import json
import re

from strata.model.text.chat import Tool
from strata.model.text.grammar import Rules, literal
from strata.model.text.loose_json import BrokenJson, JsonReader, dump
from strata.model.text.scanner import Scan, Scanner, discard

BARE_OPENER = '{"name"'
FENCES = ("```json", "```")

_SURPLUS = re.compile(r"[\s}\]`]*")  # closing brackets too many, or the end of a code block


def read_json_calls(text: Scanner, closer: str) -> Scan[bool]:
    """What follows an opener."""
    yield from text.accept(*FENCES)
    is_list = yield from text.accept("[")
    if not (yield from _read_call(text, closer)):
        return False
    while True:
        start = text.position
        if not ((yield from text.accept(",")) or (yield from text.sees("{"))):
            break
        if not (yield from _read_call(text, closer)):
            if not text.is_cut:
                text.rewind(start)
            break
    if is_list:
        yield from text.accept("]")
    start = text.position
    yield from text.run(_SURPLUS)
    if not (yield from text.accept(closer)) and not (yield from text.at_end()):
        text.rewind(start)
    return True


def read_bare_call(text: Scanner, closer: str) -> Scan[bool]:
    """Without its opener, an object is a call only if it names a tool and the closer follows."""
    start = text.position
    if (yield from _read_head(text)) not in text.options.tools:
        return False
    text.rewind(start)
    call = yield from _read_whole(text)
    if call is None or not (yield from text.accept(closer)):
        return False
    text.call(call[0])
    text.arguments(call[1])
    return True


def write_json_call(rules: Rules, tool: Tool) -> str:
    head = literal(f'{{"name": "{tool.name}", "arguments": ')
    return f'{head} {rules.arguments(tool)} "}}"'


def _read_call(text: Scanner, closer: str) -> Scan[bool]:
    """The usual layout is streamed. Any other is read whole first."""
    start = text.position
    if (name := (yield from _read_head(text))) is not None:
        text.call(name)
        try:
            text.arguments("{")
            yield from JsonReader(text, text.arguments).items("}")
            if (yield from text.sees(",", "}")):
                yield from JsonReader(text, discard).items("}")
        except BrokenJson:  # the rest of the call is not content
            yield from text.until((closer, closer.replace("/", "")), discard)
        return True
    text.rewind(start)
    if (call := (yield from _read_whole(text))) is not None:
        text.call(call[0])
        text.arguments(call[1])
    return call is not None


def _read_head(text: Scanner) -> Scan[str | None]:
    """Reads up to the first argument, and returns the tool's name."""
    name: list[str] = []
    for expected in ("{", '"name"', ":", '"'):
        if not (yield from text.accept(expected)):
            return None
    if (yield from text.until(('"', "\n", "\\"), name.append)) != '"':
        return None
    for options in (['"'], [","], ['"arguments"', '"parameters"'], [":"], ["{"]):
        if not (yield from text.accept(*options)):
            return None
    return "".join(name) if name and (yield from text.sees('"', "'", "}")) else None


def _read_whole(text: Scanner) -> Scan[tuple[str, str] | None]:
    pieces: list[str] = []
    if not (yield from text.accept("{")):
        return None
    yield from text.accept("{")  # Qwen2.5's template showed doubled braces, and models have learned them
    try:
        yield from JsonReader(text, pieces.append).items("}")
        call = json.loads("{" + "".join(pieces))
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
        written = dump(arguments).encode().decode()  # refuses half a surrogate pair
    except (BrokenJson, ValueError, RecursionError):
        return None
    name, tools = call.get("name"), text.options.tools
    if name is None and "arguments" in call and len(tools) == 1:  # as Granite does if it has no choice
        (name,) = tools
    return (name, written) if name and isinstance(name, str) and isinstance(arguments, dict) else None
