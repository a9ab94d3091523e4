"""Collects the rules of an answer's grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from strata.model.text.chat import Json, Tool
from strata.model.text.schemas import CHECKED_FORMATS, for_grammar, listed_values, types_of, variants
from strata.shm.errors import InputError

MAX_CHARACTERS = 1 << 20
ANY_TEXT = "/(?s:.*)/"

# One layout, that of the templates. With free white space, a model can fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DATE = (
    r"[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
    r"|02-(0[1-9]|[12][0-9]))"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
# For strings that stand outside JSON. Each takes only valid values, though not every rare spelling.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


@dataclass(frozen=True)
class Constraint:
    """What an answer must be."""

    tools: Sequence[Tool] = ()  # those that it may call
    must_call: bool = False
    parallel_calls: bool = True
    schema: Json | None = None  # of its content
    strict_schema: bool = True

    @property
    def allows_prose(self) -> bool:
        return self.schema is None and not self.must_call


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names = 0
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def add(self, body: str, name: str | None = None, options: str = "") -> str:
        """Returns the rule's name."""
        name = name or self.new_name()
        self._lines.append(f"{name}{options}: {body}")
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise unenforceable(f"its grammar has more than {MAX_CHARACTERS} characters")
        return name

    def terminal(self, body: str) -> str:
        """The lexer never goes back, so alternatives that begin alike must each be one terminal."""
        return self.add(body, self.new_name().upper())

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self.add(body, options="[lazy]")

    def text_without(self, *markers: str) -> str:
        listed = " | ".join(map(literal, markers))
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} ({listed}) {ANY_TEXT})") if markers else ANY_TEXT

    def json(self, schema: object, root: Json, strict: bool) -> str:
        """A JSON value that fits a part of `root`. Unless it is strict, as far as that can be enforced."""
        options = {"x-guidance": _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}}
        body = f"%json {json.dumps(for_grammar(schema, root) | options)}"
        if not strict and (len(body) > MAX_CHARACTERS // 2 or not _compiles(body)):
            types = {kind for each in variants(schema, root) for kind in types_of(each)}
            typed = f"%json {json.dumps({'type': sorted(types)} | options)}"
            body = typed if types and _compiles(typed) else f"%json {json.dumps(options)}"
        return self.add(body)

    def arguments(self, tool: Tool) -> str:
        """A call's arguments, in JSON."""
        schema = (tool.schema or {"additionalProperties": False}) | {"type": "object"}
        return self.json(schema, schema, tool.strict)

    def bare_string(self, variant: Json, end: str, strict: bool) -> str:
        """A string without quotes or escapes, and the marker that ends it."""
        conditions = [f"({each})" for each in _string_conditions(variant, strict)]
        if not strict:
            conditions = [each for each in conditions if _compiles(self._joined([each], end))]
        return self.lazy(self._joined(conditions, end))

    @staticmethod
    def _joined(conditions: list[str], end: str) -> str:
        return f"({' & '.join(conditions) or ANY_TEXT}) {literal(end)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unenforceable(cause: str) -> InputError:
    first_line = cause.partition("\n")[0][:300]  # llguidance goes on to quote the grammar
    return InputError(f"the schema cannot be enforced: {first_line}", "invalid_schema")


def check_schema(schema: Json) -> None:
    """Refuses a schema that cannot be enforced. It needs no model."""
    rules = Rules()
    if problem := _problem(rules.grammar(rules.json(schema, schema, strict=True))):
        raise unenforceable(problem)


def _compiles(body: str) -> bool:
    return _problem(f"start: {body}") is None


def _problem(grammar: str) -> str | None:
    from llguidance import LLMatcher  # slow to import, and most runs never need it

    failed, remarks = LLMatcher.validate_grammar_with_warnings(grammar)
    return remarks[0] if failed else None


def _string_conditions(variant: Json, strict: bool) -> list[str]:
    if strict and (keys := sorted(variant.keys() & {"$ref", "allOf", "if", "not"})):
        raise unenforceable(f"this model writes strings outside JSON, where {keys[0]} is not supported")
    conditions = []
    if words := [word for word in listed_values(variant) or [] if isinstance(word, str)]:
        conditions.append(" | ".join(map(literal, words)))
    if isinstance(pattern := variant.get("pattern"), str):
        conditions.append(_regex(_whole_match(pattern)))
    if (name := str(variant.get("format"))) in CHECKED_FORMATS:
        conditions.append(_regex(_FORMATS[name]))
    if variant.keys() & {"minLength", "maxLength"}:
        conditions.append(f"/(?s:.{{{variant.get('minLength', 0)!r},{variant.get('maxLength', '')}}})/")
    return conditions


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it has anchors."""
    choices: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            choices.append([])
        else:
            choices[-1].append(re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), piece))
    return "|".join(
        ("" if each[:1] == ["^"] else "(?s:.*)")
        + "".join(each[each[:1] == ["^"] : len(each) - (each[-1:] == ["$"])])
        + ("" if each[-1:] == ["$"] else "(?s:.*)")
        for each in choices
    )


def _regex(pattern: str) -> str:
    escaped = {"/": r"\/", "\n": r"\n"}
    return "/(" + re.sub(r"\\.|[/\n]", lambda found: escaped.get(found[0], found[0]), pattern) + ")/"
