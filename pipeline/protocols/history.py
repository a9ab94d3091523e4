"""Builds the messages that a chat template gets, from the history in any API's body."""

import base64
import re
from dataclasses import dataclass, field

from strata.model.text.chat import Json, as_object
from strata.pipeline.protocols.bodies import read_part
from strata.pipeline.protocols.errors import unsupported
from strata.shm.errors import InputError

Content = str | list[Json]

# Some agents open the system prompt with a line such as `x-anthropic-billing-header: cc_version=2.1.4f0;`.
# Its values change between requests, so no prefix would ever be reused.
_BILLING_LINE = re.compile(
    r"""\A\s*x-(?: [\w-]{0,50}billing[\w-]{0,50}: | [\w-]{1,100}:(?=[^\n]{0,1000}\bcch=) )
        (?: (?:[ \t]*[\w.-]{1,100}=[^;\n]*;?){1,50} | [^\n]* ) \s*""",
    re.IGNORECASE | re.VERBOSE,
)
_TEXT_FILE = re.compile(r"data:text/[^,]{0,100};base64,")
_PACKED = "strata:"


@dataclass
class Turn:
    """One message. Its pieces are joined with line breaks."""

    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None  # of the call that a tool message answers
    left_out: InputError | None = None  # names the first part that the model cannot read

    def add(self, content: Content, path: str) -> None:
        if isinstance(content, str):
            self.texts.append(content)
        else:
            for index, part in enumerate(content):
                self.add_part(part, f"{path}[{index}]")

    def add_part(self, part: Json, path: str) -> None:
        """The APIs use different names for their types, so one function reads them all."""
        match part:
            case {"type": "text" | "input_text" | "output_text"}:
                self.texts.append(read_part(part.get("text"), str, f"{path}.text"))
            case {"type": "refusal", "refusal": str(text)} | {"type": "compaction", "content": str(text)}:
                self.texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                self.texts += [*_headings(part), text]
            case {"type": "document", "source": {"content": inner}} | {
                "type": "search_result",
                "content": inner,
            }:
                self.texts += _headings(part)
                self.add(read_content(inner, path), f"{path}.content")
            case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file) if (
                contents := _text_file(file)
            ) is not None:
                self.texts += [*_headings(file), contents]
            case {"type": "tool_reference", "tool_name": str(name)}:
                self.texts.append(f"[A tool_reference was left out. You can call the tool {name}.]")
            case _:
                self.leave_out(part.get("type"), path)

    def leave_out(self, kind: object, path: str) -> None:
        what = f"content of type {str(kind)[:40]!r}"
        self.texts.append(f"[Left out: {what}. You can read only text.]")
        self.left_out = self.left_out or unsupported(path, f"{path}: {what}")

    def add_call(self, call_id: str | None, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": as_object(arguments)}  # templates expect an object
        self.calls.append({"id": call_id, "type": "function", "function": function})

    def message(self) -> Json:
        optional = {
            "name": self.name,
            "reasoning_content": "\n".join(self.reasoning),
            "tool_call_id": self.call_id,
            "tool_calls": self.calls,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": "\n".join(self.texts), **given}


class History:
    def __init__(self) -> None:
        self._turns: list[Turn] = []

    def begin(self, role: str) -> Turn:
        self._turns.append(Turn("system" if role == "developer" else role))
        return self._turns[-1]

    def join(self, role: str) -> Turn:
        """The last turn if it has this role, or else a new one."""
        return self._turns[-1] if self._turns and self._turns[-1].role == role else self.begin(role)

    def messages(self) -> list[Json]:
        """Refuses a question about an image or the like, since any answer would be made up.

        Elsewhere a line stands in for it, or one screenshot would fail every later turn of an agent.
        Some agents send a tool's images as a user message just after its result.
        """
        match [turn for turn in self._turns if turn.role != "system"][-2:]:
            case [Turn("tool"), _]:
                pass
            case [*_, Turn("user", left_out=InputError() as error)]:
                raise error
        messages, is_leading = [], True
        for turn in self._turns:
            if is_leading := is_leading and turn.role == "system":
                turn.texts = [kept for text in turn.texts if (kept := _BILLING_LINE.sub("", text))]
            if turn.texts or not is_leading:
                messages.append(turn.message())
        return messages


def read_content(value: object, path: str) -> Content:
    return value if isinstance(value, str) else read_part(value, list[Json], path)


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back with reasoning. Many drop reasoning that has none."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty if another service wrote it."""
    return (_from_base64(packed[len(_PACKED) :]) or "") if packed and packed.startswith(_PACKED) else ""


def _headings(part: Json) -> list[str]:
    values = (part.get(key) for key in ("filename", "title", "source", "context"))
    return [value for value in values if value and isinstance(value, str)]


def _text_file(file: Json) -> str | None:
    data = str(file.get("file_data"))
    return _from_base64(data[found.end() :]) if (found := _TEXT_FILE.match(data)) else None


def _from_base64(text: str) -> str | None:
    try:
        return base64.b64decode(text).decode("utf-8-sig")
    except ValueError:
        return None
