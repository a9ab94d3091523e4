"""Kimi K2, and DeepSeek before V3.2. Tokens enclose the calls and each call, and end a call's name."""

import re

from strata.model.text.chat import Json
from strata.model.text.formats.base import ChatFormat
from strata.model.text.grammar import Constraint, Rules, literal
from strata.model.text.loose_json import dump, read_arguments
from strata.model.text.scanner import Scan, Scanner

_HEADER = re.compile(r"[\w.:\s-]*")


class _Sectioned(ChatFormat):
    before_json = after_json = between_calls = ""

    def __init__(self, section: tuple[str, str], call: tuple[str, str], separator: str) -> None:
        self._section, self._call, self._separator = section, call, separator
        self.control_markers = (*section, *call, separator)
        self.call_openers = (section[0], call[0])
        self.signature = (section[0], self.before_json.strip())

    def read_name(self, text: Scanner) -> Scan[str]:
        """Reads from a call's opener to its JSON."""
        name = yield from text.run(_HEADER)
        yield from text.accept(self._separator)
        return name.strip()

    def write_name(self, name: str) -> str:
        raise NotImplementedError

    def read_calls(self, text: Scanner) -> Scan[bool]:
        yield from text.accept(self._section[0])
        found, start = False, text.position
        while (yield from text.accept(self._call[0])):
            name = yield from self.read_name(text)
            if not name or (yield from text.peek()) != "{":
                if not text.is_cut:
                    text.rewind(start)
                break
            text.call(name)
            yield from read_arguments(text, (*self._call, self._section[1]))
            for closer in filter(None, (self.after_json.strip(), self._call[1])):
                yield from text.accept(closer)
            found, start = True, text.position
        if found:
            yield from text.accept(self._section[1])
        return found

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        calls = (f"{self.write_name(tool.name)} {rules.arguments(tool)}" for tool in constraint.tools)
        call = rules.add(f"({' | '.join(calls)}) {literal(self.after_json + self._call[1])}")
        first = rules.terminal(f"{prose} {literal(self._section[0] + self._call[0])}")
        later = f" ({literal(self.between_calls + self._call[0])} {call})*" * constraint.parallel_calls
        return f"{first} {call}{later} {literal(self._section[1])}"


class Kimi(_Sectioned):
    """A call's name is `functions.NAME:N`, which also serves as its id."""

    name = "kimi"
    end_tokens = ("[EOS]", "[EOT]")

    def __init__(self) -> None:
        section = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
        super().__init__(
            section, ("<|tool_call_begin|>", "<|tool_call_end|>"), "<|tool_call_argument_begin|>"
        )

    def adapt(self, messages: list[Json], tools: list[Json], source: str) -> tuple[list[Json], list[Json]]:
        """The model copies the form of earlier ids, so they must be its own, and not a client's."""
        adapted, own_ids, count = [], {}, 0
        for message in messages:
            calls = []
            for call in message.get("tool_calls", []):
                own_ids[str(call.get("id"))] = own = (
                    f"functions.{call.get('function', call).get('name')}:{count}"
                )
                calls.append(call | {"id": own})
                count += 1
            if (given := str(message.get("tool_call_id", ""))) in own_ids:
                message = message | {"tool_call_id": own_ids[given]}
            adapted.append(message | {"tool_calls": calls} if calls else message)
        return adapted, tools

    def read_name(self, text: Scanner) -> Scan[str]:
        return re.sub(r"^functions\.|:\d+$", "", (yield from super().read_name(text)))

    def write_name(self, name: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {literal(self._separator)}"


class DeepSeekV31(_Sectioned):
    name = "deepseek-v3.1"

    def __init__(self) -> None:
        def token(*words: str) -> str:
            return "<\uff5c" + "\u2581".join(words) + "\uff5c>"

        section, call = (
            (token("tool", kind, "begin"), token("tool", kind, "end")) for kind in ("calls", "call")
        )
        super().__init__(section, call, token("tool", "sep"))
        self.end_tokens = (token("end", "of", "sentence"),)

    def adapt(self, messages: list[Json], tools: list[Json], source: str) -> tuple[list[Json], list[Json]]:
        """DeepSeek's own templates want arguments as text, and leave it to the caller to list the tools."""
        if not re.search(r"arguments\W*\|\s*tojson", source):
            messages = list(map(_with_arguments_as_text, messages))
        if tools and not re.search(r"\b(if|in) tools\b", source):
            has_system = messages[0]["role"] == "system"
            texts = [messages[0]["content"]] * has_system + [self._describe(tools)]
            messages = [{"role": "system", "content": "\n\n".join(texts)}, *messages[has_system:]]
        return messages, tools

    def _describe(self, tools: list[Json]) -> str:
        example = f"{self._call[0]}{self.head('NAME')}ARGUMENTS{self.after_json}{self._call[1]}"
        return "\n".join(
            [
                "## Tools\nYou can call these tools:",
                *(dump(tool["function"]) for tool in tools),
                "Write calls in exactly this form, where ARGUMENTS is a JSON object:",
                f"{self._section[0]}{example}{self._section[1]}",
            ]
        )

    def head(self, name: str) -> str:
        return name + self._separator

    def write_name(self, name: str) -> str:
        return literal(self.head(name))


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 put the word `function` before the separator, and the JSON in a code block."""

    name = "deepseek-v3"
    before_json, after_json, between_calls = "\n```json\n", "\n```", "\n"

    def head(self, name: str) -> str:
        return f"function{self._separator}{name}{self.before_json}"

    def read_name(self, text: Scanner) -> Scan[str]:
        yield from super().read_name(text)
        name = yield from text.run(_HEADER)
        yield from text.accept(self.before_json.lstrip())
        return name.strip()


def _with_arguments_as_text(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    calls = [
        {"type": "function", "function": each | {"arguments": dump(each.get("arguments", {}))}}
        for each in functions
    ]
    return message | {"tool_calls": calls}
