"""Calls in which tags surround the name and each parameter, and strings stand bare."""

import json
import re
from dataclasses import dataclass

from strata.model.text.chat import Json, ParserOptions, Tool
from strata.model.text.formats.base import ChatFormat, Strings
from strata.model.text.grammar import Constraint, Rules, literal, unenforceable
from strata.model.text.loose_json import PYTHON_WORDS, BrokenJson, JsonReader, dump, read_arguments
from strata.model.text.scanner import SPACES, Scan, Scanner, Sink, discard
from strata.model.text.schemas import properties_of, type_name, types_of, variants

_INSIDE_TAG = re.compile(r"[^<>\n]*")
_NAME = re.compile(r"[\w.:/-]+")
_FIRST_CHARACTERS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_UNENFORCED = {"$ref", "allOf", "const", "dependentRequired", "dependentSchemas", "enum", "if", "not"}
_UNENFORCED |= {"maxProperties", "minProperties", "patternProperties"}


@dataclass(frozen=True)
class Tag:
    """A tag that holds a name."""

    opener: str
    closers: Strings  # what follows the name; a model may leave out all but one
    written: str  # as the template writes it, with {} for the name


class TaggedFormat(ChatFormat):
    wrapper: Strings = ()  # an opener and a closer around the calls
    wraps_each_call = False
    head: Tag
    key: Tag
    value_end: str
    call_end: str
    padding = ""  # on both sides of a value
    line_break = "\n"  # between the tags

    # The parser.

    def read_calls(self, text: Scanner) -> Scan[bool]:
        any_name = not self.wrapper  # without its opener, only a call of an offered tool counts
        while self.wrapper and (yield from text.accept(self.wrapper[0])):
            any_name = True
        found = False
        while (name := (yield from self._read_head(text, any_name or found))) is not None:
            text.call(name)
            if (yield from text.sees("{")) and not text.is_cut:
                yield from read_arguments(text, (self.call_end, *self.wrapper))
                yield from text.accept(self.call_end)
            else:
                yield from self._read_parameters(text, text.options.tools.get(name, {}))
            found = True
        while found and (yield from text.accept(*self.wrapper[1:])):
            pass
        return found

    def read_key(self, inside_tag: str) -> tuple[str, list[str] | None]:
        """A parameter's name, and its types if the tag gives them."""
        return inside_tag.strip(" \"'"), None

    def _read_tag(self, text: Scanner, tag: Tag) -> Scan[str | None]:
        if not (yield from text.accept(tag.opener)):
            return None
        yield from text.run(SPACES)
        inside = yield from text.run(_INSIDE_TAG)
        is_closed = not tag.closers
        for closer in tag.closers:
            is_closed |= bool((yield from text.accept(closer)))
        return inside if is_closed and not text.is_cut else None

    def _read_head(self, text: Scanner, any_name: bool) -> Scan[str | None]:
        """A tool's name, if a call begins here. Otherwise it reads nothing, unless the answer is cut off."""
        start = text.position
        name = ((yield from self._read_tag(text, self.head)) or "").strip(" \"'")
        is_offered = name in text.options.tools
        if is_offered and (yield from self._sees_tag(text)):
            return name
        # Models that also know JSON calls sometimes write an object in place of the parameters' tags.
        if is_offered and any_name and (yield from text.sees('{"', "{\n", "{}")):
            return name
        if any_name and _NAME.fullmatch(name) and (yield from text.sees(self.key.opener, self.call_end)):
            return name
        if not text.is_cut:
            text.rewind(start)
        return None

    def _sees_tag(self, text: Scanner) -> Scan[bool]:
        """Whether what comes next may follow a name or a value."""
        tags = (self.key.opener, self.call_end, self.head.opener, *self.wrapper)
        return (yield from text.sees(*tags)) or (yield from text.at_end())

    def _read_parameters(self, text: Scanner, types: dict[str, list[str]]) -> Scan[None]:
        text.arguments("{")
        given: set[str] = set()
        while (inside := (yield from self._read_tag(text, self.key))) is not None:
            key, said = self.read_key(inside)
            text.arguments(f"{', ' * bool(given)}{dump(key)}: ")
            given.add(key)
            value = _Value(types.get(key, types.get("", [])) if said is None else said, text.arguments)
            if self.padding and (yield from text.peek()) == self.padding:
                text.take(1)
            if not text.options.enforced:
                yield from self._read_value(text, value, types, given)
            elif end := (yield from text.until((self._written_value_end,), value.write)):
                text.take(len(end))
            if text.is_cut:
                return
            value.close(trims=bool(self.padding) and not text.options.enforced)
        if (yield from text.accept(self.call_end)) or not text.is_cut:
            text.arguments("}")

    def _read_value(
        self, text: Scanner, value: "_Value", types: dict[str, list[str]], given: set[str]
    ) -> Scan[None]:
        """A value may hold any tag as text, and may lack its own closing tag. What follows a tag decides."""
        tags = (self.value_end, self.key.opener, self.call_end, self.head.opener, *self.wrapper)
        while tag := (yield from text.until(tags, value.write)):
            start, length = text.position, len(tag)
            if tag == self.value_end:
                text.take(length)
                if (yield from self._sees_tag(text)):
                    return
                is_text = True
            elif tag == self.key.opener:
                key, _ = self.read_key((yield from self._read_tag(text, self.key)) or "")
                is_text = not key or key in given or not (key in types or "" in types or not types)
            elif tag in self.call_openers and not (yield from self._read_opening(text)):
                is_text = True
            else:
                text.rewind(start)
                end = yield from self._find_value_end(text)
                is_text, length = end is not None, (end or start) - start
            text.rewind(start)
            if not is_text:
                value.drop_line_break(bool(self.line_break) and not self.padding)
                return
            value.write(text.take(length))

    def _read_opening(self, text: Scanner) -> Scan[bool]:
        yield from text.accept(*self.wrapper[:1])
        return (yield from self._read_head(text, any_name=True)) is not None

    def _find_value_end(self, text: Scanner) -> Scan[int | None]:
        """The position of the next closing tag of a value that belongs to no later call."""
        in_call = False
        tags = (self.value_end, self.head.opener, self.call_end)
        while not text.no_value_end_ahead and (tag := (yield from text.until(tags, discard))):
            start = text.position
            if tag == self.head.opener and (yield from self._read_head(text, any_name=True)):
                in_call = True
                continue
            text.rewind(start + len(tag))
            in_call &= tag != self.call_end
            if tag == self.value_end and not in_call and (yield from self._sees_tag(text)):
                return start
        text.no_value_end_ahead = True
        return None

    # The grammar.

    @property
    def _written_value_end(self) -> str:
        return self.padding + self.value_end

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        call = rules.add(" | ".join(self._write_call(rules, tool) for tool in constraint.tools))
        gap, head = self.line_break, self.head.opener
        if not self.wrapper:
            first = rules.terminal(f"{prose} {literal(head)}")
            return f"{first} {call}" + f' ("\\n"? {literal(head)} {call})*' * constraint.parallel_calls
        opener, closer = self.wrapper
        first = rules.terminal(f"{prose} {literal(opener + gap)}? {literal(head)}")
        if self.wraps_each_call:
            later = f" ({literal(gap + opener + gap + head)} {call} {literal(gap + closer)})*"
            return f"{first} {call} {literal(gap + closer)}" + later * constraint.parallel_calls
        later = f" ({literal(gap + head)} {call})*" * constraint.parallel_calls
        return f"{first} {call}{later} {literal(gap + closer)}"

    def write_key(self, name: str, is_string: bool) -> str:
        return literal(self.key.written.format(name) + self.padding)

    def _write_call(self, rules: Rules, tool: Tool) -> str:
        """From the tool's name on."""
        root = tool.schema or {}
        head = literal(self.head.written.format(tool.name).removeprefix(self.head.opener))
        shapes = [self._write_parameters(rules, tool, each) for each in variants(root, root)] or [""]
        return f"{head} {self.write_gap()} ({' | '.join(shapes)})"

    def write_gap(self) -> str:
        return literal(self.line_break)

    def _write_parameters(self, rules: Rules, tool: Tool, variant: Json) -> str:
        if tool.strict and (keys := sorted(variant.keys() & _UNENFORCED)):
            raise unenforceable(f"this model writes no JSON, so {keys[0]} cannot stand at a tool's top")
        properties, required = properties_of(variant)
        items = []
        for name, schema in properties.items():
            if choices := self._write_parameter(rules, tool, name, schema):
                items.append(rules.add(f"({choices}) {self.write_gap()}") + "?" * (name not in required))
        others = variant.get("additionalProperties")
        if others and not properties and not (tool.strict and variant.keys() - _OBJECT_KEYWORDS):
            choices = self._write_parameter(rules, tool, None, others)
            items += [f"(({choices}) {self.write_gap()})*"] * bool(choices)
        return " ".join([*items, literal(self.call_end)])

    def _write_parameter(self, rules: Rules, tool: Tool, name: str | None, schema: object) -> str:
        """Strings stand bare, and all else is JSON. A name of None stands for any."""
        root, end = tool.schema or {}, self._written_value_end
        strings, others = [], []
        for variant in variants(schema, root):
            types = types_of(variant)
            if "string" in types or not variant:
                strings.append(rules.bare_string(variant, end, tool.strict))
            if "boolean" in types and self.padding and variant.keys() == {"type"}:
                others.append('"True" | "False"')  # as Qwen's templates print them
            if rest := [kind for kind in types if kind != "string"]:
                others.append(rules.json(variant | {"type": rest}, root, tool.strict))
            elif not types:
                others.append(rules.json(variant, root, tool.strict))

        def key(is_string: bool) -> str:
            if name is not None:
                return self.write_key(name, is_string)
            return rules.terminal(self.write_key("\0", is_string).replace("\\u0000", '" /[a-zA-Z0-9_.-]+/ "'))

        choices = [f"{key(True)} ({' | '.join(strings)})"] if strings else []
        return " | ".join(
            choices + ([f"{key(False)} ({' | '.join(others)}) {literal(end)}"] if others else [])
        )


class _Value:
    """Turns a parameter's text into JSON. It streams a string as soon as the text can be nothing else."""

    def __init__(self, types: list[str], emit: Sink) -> None:
        self._types, self._emit = types, emit
        self._held = ""
        self._is_string = False
        self._other_starts = "".join(_FIRST_CHARACTERS.get(kind, "") for kind in types or _FIRST_CHARACTERS)

    def write(self, text: str) -> None:
        self._held += text
        if not self._is_string and self._must_be_string():
            self._is_string = True
            self._emit('"')
        if self._is_string:  # a last line break may be padding
            ready = self._held.removesuffix("\n")
            self._held = self._held[len(ready) :]
            self._emit(dump(ready)[1:-1])

    def drop_line_break(self, wanted: bool) -> None:
        self._held = self._held.removesuffix("\n") if wanted else self._held

    def close(self, trims: bool) -> None:
        self.drop_line_break(trims)
        self._emit(dump(self._held)[1:] if self._is_string else self._typed())

    def _must_be_string(self) -> bool:
        if self._types == ["string"]:
            return True
        if self._types and "string" not in self._types:
            return False
        start = self._held[:100].strip()
        return len(start) > len("false") and start[0] not in self._other_starts

    def _typed(self) -> str:
        """The tags hold only text, so the schema says whether `2` is a number."""
        if f'"{self._held}"' in self._types:
            return dump(self._held)
        word, may_be_string = self._held.strip(), "string" in self._types
        word = PYTHON_WORDS.get(word, word)
        if word.startswith(("{", "[")):
            word = _repaired(word, forgives=bool(self._types) and not may_be_string)
        try:
            value = json.loads(word)
            written = dump(value).encode().decode()  # refuses NaN, and half a surrogate pair
        except (ValueError, RecursionError):
            return dump(self._held)
        kind = type_name(value)
        fits = kind in self._types or (kind == "integer" and "number" in self._types)
        return written if kind != "string" and (fits or not may_be_string) else dump(self._held)


def _repaired(word: str, forgives: bool) -> str:
    """Loose JSON as proper JSON. Some templates print lists as Python does, and so models do."""
    pieces: list[str] = []
    text = Scanner(ParserOptions())
    text.feed(word)
    text.ended = True
    try:
        next(JsonReader(text, pieces.append).value(), None)
    except BrokenJson:
        return ""
    return "".join(pieces) if forgives and not text.unread else word
