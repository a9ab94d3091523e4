"""The Jinja template that makes a prompt from a record's fields."""

import functools
import json
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from strata.pipeline.batch.bounded import bounded_map
from strata.pipeline.batch.records import (
    MAX_ROW_CHARACTERS,
    Fields,
    Record,
    as_text,
    is_blank,
    key_name,
    too_large,
    variable_name,
    whole,
)
from strata.shm.errors import InputError

_WHOLE_RECORD = "record"

_Failure = tuple[str, str]  # a code and a message


class RecordTemplate:
    """Even compiling a template evaluates its constants, so all of Jinja's work is done in a child."""

    def __init__(self, source: str) -> None:
        self.source = source
        ((_, found),) = bounded_map(_analyze, [(None, source)])
        if isinstance(found, str):
            raise InputError(found)
        self._variables, optional, self._has_conditions = found
        if not self._variables:
            raise InputError(
                "the template is neither a file nor a text that uses a field, as in "
                f'"Classify: {{{{ body }}}}": {source[:80]!r}'
            )
        self.takes_whole_record = _WHOLE_RECORD in self._variables
        self.fields = frozenset(map(variable_name, self._variables - {_WHOLE_RECORD}))
        self._needed = self._variables - optional - {_WHOLE_RECORD}
        self._bind = functools.lru_cache(maxsize=256)(self._bindings)

    def missing(self, names: tuple[str, ...]) -> list[str]:
        """The variables that the template needs, and that none of these fields gives."""
        return sorted(self._needed - self._bindings(names).keys())

    def fill(self, records: Iterable[Record]) -> Iterator[Record]:
        """Gives each record its prompt or an error. A field's value is only printed, never parsed."""
        items = ((record, None if record.error else self._values(record.fields)) for record in records)
        for record, rendered in bounded_map(self._render, items):
            if isinstance(rendered, str):
                record.prompt = rendered
            elif rendered:
                record.error = rendered
            yield record

    def _values(self, fields: Fields) -> Fields:
        values = {variable: _value(fields[name]) for variable, name in self._bind(tuple(fields)).items()}
        if self.takes_whole_record and _WHOLE_RECORD not in values:
            values[_WHOLE_RECORD] = {name: _value(value) for name, value in fields.items()}
        return values

    def _bindings(self, names: tuple[str, ...]) -> dict[str, str]:
        """The field for each variable. Letter case and punctuation may differ, and the closest name wins."""
        spelled = {spell(name): name for spell in (variable_name, key_name) for name in reversed(names)}
        found = ((v, v if v in names else spelled.get(variable_name(v))) for v in self._variables)
        return {variable: name for variable, name in found if name is not None}

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return _environment().from_string(self.source)

    def _render(self, values: Fields | None) -> str | _Failure | None:
        if values is None:
            return None
        is_empty = values and all(map(is_blank, values.values()))  # as in a row of totals
        if is_empty and not self._has_conditions:
            return "empty_prompt", "every field that the template uses is empty"
        try:
            prompt = self._compiled.render(values)
            prompt.encode()
        except jinja2.UndefinedError as error:
            return "missing_field", f"the record lacks a field of the template: {error}"
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            return "template_failed", f"the template failed: {error!s:.300}"
        if len(prompt) > MAX_ROW_CHARACTERS:
            return too_large().code, str(too_large())
        return ("empty_prompt", "the prompt is empty") if is_blank(prompt) else prompt


class _Absent(jinja2.StrictUndefined):
    """An error to print, but false in a condition, so that `{% if note %}` suits records without a note."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, undefined=_Absent, finalize=_printed, extensions=[loopcontrols]
    )
    # Jinja's own `tojson` escapes HTML and accents. With `random`, a resume would not know its rows.
    environment.filters["tojson"] = _to_json
    del environment.filters["random"], environment.globals["lipsum"]
    return environment


def _analyze(source: str) -> tuple[set[str], set[str], bool] | str:
    """All variables, those that may be absent, and whether it has conditions. Or else what is wrong."""
    try:
        tree = _environment().parse(source)
        variables = meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError as error:
        hint = "; write a name with spaces as ticket_subject" if "end of print" in str(error) else ""
        return f"the template is broken at line {error.lineno}: {error.message}{hint}"
    guards = (node for node in tree.find_all((nodes.Test, nodes.Filter)))
    guarded = (guard.node for guard in guards if guard.name in ("defined", "undefined", "default", "d"))
    # Jinja does not report its own functions, but a column may be called `range` or `namespace`.
    called = {id(call.node) for call in tree.find_all(nodes.Call)}
    printed = {name.name for name in tree.find_all(nodes.Name) if id(name) not in called}
    variables |= printed & tree.environment.globals.keys()  # type: ignore[union-attr]
    optional = {node.name for node in guarded if isinstance(node, nodes.Name)}
    return variables, optional, bool(optional or any(tree.find_all((nodes.If, nodes.CondExpr, nodes.Or))))


def _value(value: Any) -> Any:
    """The same value from every format. Numbers, truth values, lists and objects keep their types."""
    if isinstance(value, int | float | list | dict) and not is_blank(value):
        return whole(value)
    text = unicodedata.normalize("NFC", as_text(value).replace("\r\n", "\n"))
    return text if "\n" in text.strip() else text.strip()  # but code keeps its first line's indent


def _printed(value: Any) -> Any:
    return value if isinstance(value, jinja2.Undefined) else as_text(value)


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=as_text)
