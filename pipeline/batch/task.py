"""What a job asks of every record: the keys of [job], with their files read and checked."""

import functools
import io
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from strata.model.text.grammar import check_schema
from strata.pipeline import config
from strata.pipeline.batch.inputs.header import Wanted
from strata.pipeline.batch.inputs.text import read_text
from strata.pipeline.batch.keys import EVERYDAY_KEYS, KEYS, bare_schema, parse_tools
from strata.pipeline.batch.records import Fields, key_name
from strata.pipeline.batch.template import RecordTemplate
from strata.shm.errors import InputError

T = TypeVar("T")

_FILE_NAME = re.compile(r"[^\s{}]+\.(txt|md|j2|jinja2?|json)", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    template: RecordTemplate | None
    system: str | None
    options: Fields  # the schema, thinking and tools, for rows that do not set their own
    samples: int
    data: frozenset[str]  # fields that are named like keys, but are not
    listed_keys: frozenset[str]  # fields that are keys, although they would pass for data

    @classmethod
    def load(cls, job: config.Job) -> "Task":
        try:
            io.TextIOWrapper(io.BytesIO(), job.encoding or "utf-8")
        except LookupError:
            raise InputError(f'job.encoding must be a name such as "cp1252", not "{job.encoding}"') from None
        if unknown := [name for name in job.keys if key_name(name) not in KEYS]:
            raise InputError(f'job.keys has "{unknown[0]}", which is no key of a row')
        options: Fields = {}
        if job.schema is not None:
            options["schema"] = bare_schema(_json("schema", job.schema, dict[str, Any]))
            check_schema(options["schema"])
        if job.thinking is not None:
            options["thinking"] = job.thinking
        if job.tools is not None:
            options["tools"] = _json("tools", job.tools, list[dict[str, Any]])
            parse_tools(options["tools"])
        return cls(
            RecordTemplate(_text("template", job.template)) if job.template else None,
            _text("system message", job.system) if job.system else None,
            options,
            job.n,
            frozenset(map(key_name, job.data)),
            frozenset(map(key_name, job.keys)),
        )

    def with_data(self, names: list[str]) -> "Task":
        return replace(self, data=frozenset(map(key_name, names)))

    @functools.cached_property
    def keys(self) -> frozenset[str]:
        """The keys that a record's fields may set."""
        if self.template is None:
            return KEYS - self.data
        printed = KEYS if self.template.takes_whole_record else self.template.fields
        presumed_data = (printed | EVERYDAY_KEYS) - {"id"} - self.listed_keys
        # `raw` would let a field's text become a control token.
        return KEYS - self.data - presumed_data - {"prompt", "messages", "raw"}

    def key_of(self, name: str) -> str | None:
        """The key that a field with this name sets, if any."""
        key = key_name(name)
        is_row_number = key == "n" and "N" in name and key not in self.listed_keys
        return key if key in self.keys and not is_row_number else None

    def wanted(self, sheet: str | None) -> Wanted:
        if self.template is None:
            return Wanted(frozenset(("prompt", "messages")), self.keys, sheet)
        # With further keys, a row of data such as "text,Tools" could pass for a better header.
        return Wanted(self.template.fields, self.keys & {"id"}, sheet)

    @property
    def settings(self) -> Fields:
        """What a resume must not change."""
        return {
            "job.template": self.template and self.template.source,
            "job.system": self.system,
            "job.thinking": self.options.get("thinking"),
            # As text, since the order of their keys shapes the answer.
            **{f"job.{key}": _encoded(self.options.get(key)) for key in ("schema", "tools")},
        }


def _text(what: str, value: str) -> str:
    """The value itself, or the file that it names."""
    if os.path.exists(value) and not os.path.isdir(value):  # noqa: PTH110, PTH112  (never raises)
        try:
            with Path(value).open("rb") as file:
                return read_text(file, value).rstrip()
        except OSError as error:
            raise InputError(f"cannot read the {what} in {value}: {error.strerror}") from None
    if _FILE_NAME.fullmatch(value):
        raise InputError(f"cannot read the {what} in {value}: there is no such file")
    return value


def _json(what: str, value: object, kind: type[T]) -> T:
    text = _text(what, value) if isinstance(value, str) else msgspec.json.encode(value)
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"cannot read the {what} in {str(value)[:100]}: {error}") from None


def _encoded(value: object) -> str | None:
    return None if value is None else msgspec.json.encode(value).decode()
