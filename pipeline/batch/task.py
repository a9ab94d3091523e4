"""What a job asks of every record: the keys of [job], with their files read and checked."""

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
from strata.pipeline.batch.keys import KEYS, bare_schema, parse_tools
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

    @classmethod
    def load(cls, job: config.Job) -> "Task":
        try:
            io.TextIOWrapper(io.BytesIO(), job.encoding or "utf-8")
        except LookupError:
            raise InputError(f'job.encoding must be a name such as "cp1252", not "{job.encoding}"') from None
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
        )

    def with_data(self, names: list[str]) -> "Task":
        return replace(self, data=frozenset(map(key_name, names)))

    @property
    def keys(self) -> frozenset[str]:
        """The keys that a record's fields may set."""
        if self.template is None:
            return KEYS - self.data
        # What the template prints is data. `raw` would let a field's text become a control token.
        printed = KEYS if self.template.takes_whole_record else self.template.fields
        return KEYS - self.data - {"prompt", "messages", "raw"} - (printed - {"id"})

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.template.fields if self.template else frozenset(("prompt", "messages")), self.keys)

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
