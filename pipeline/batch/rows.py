"""Turns records into rows: a prompt with its options, checked as far as is possible without a model."""

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from strata.pipeline.batch.keys import RowKeys, bare_schema, from_cell, from_json
from strata.pipeline.batch.records import Fields, Record, whole
from strata.pipeline.batch.task import Task
from strata.pipeline.checking import convert
from strata.shm.errors import InputError

_NOT_OPTIONS = ("id", "prompt", "messages", "system", "n")
_SHOWN_FIELDS = 30


class Row(Struct, kw_only=True, omit_defaults=True):
    """One request of a job. A record with `n` samples has `n` rows."""

    number: int  # from 1
    line: int
    id: str | int | None  # None if the row is broken and names no id
    sample: int | None = None  # from 1, if the record has several
    hash: str = ""  # of all that decides the row's result, except the job's settings
    prompt: Any = None
    options: Fields = {}
    carried: Fields = {}  # the record's other fields, for its result
    url: str | None = None  # in an OpenAI Batch file, where `options` is the body
    error: tuple[str, str] | None = None  # its code and message


class _BatchKeys(Struct, forbid_unknown_fields=True):
    custom_id: str | None = None
    method: str = "POST"
    url: str | None = None
    body: Fields | None = None


@dataclass(frozen=True)
class Roles:
    """What each field of a record is for."""

    keys: dict[str, str]  # the field that sets each key
    carried: tuple[str, ...]


def is_batch_request(fields: Fields) -> bool:
    is_plain = "prompt" in fields or "messages" in fields
    return not is_plain and ("custom_id" in fields or ("url" in fields and "body" in fields))


class RowMaker:
    def __init__(self, task: Task, from_table: bool = False, openai: bool = False) -> None:
        self.task = task
        self.openai = openai
        self.roles = functools.lru_cache(maxsize=256)(self._roles)  # records mostly have the same fields
        self._from_table = from_table

    def prepared(self, records: Iterable[Record]) -> Iterable[Record]:
        """Records must pass through here before `rows`."""
        return self.task.template.fill(records) if self.task.template else records

    def rows(self, number: int, record: Record) -> list[Row]:
        """A fault goes into the row's `error`. `number` counts records, and is the default id."""
        row = Row(number=number, line=record.line, id=None, url="" if self.openai else None)
        try:
            if self.openai:
                _fill_from_batch_request(row, record)
                samples = 1
            else:
                samples = self._fill(row, record)
        except InputError as error:
            row.error = (error.code, str(error))
            row.hash = _hash(row.id, (number, record.line, row.error))
            return [row]
        # Under a template, the id 7 of a workbook and the id "7" of its CSV export draw the same samples.
        row_id = str(row.id) if self.task.template else row.id
        # The options are sorted, but not the keys inside them: a schema's order shapes the answer.
        content = (row.url, row.prompt, sorted(row.options.items()))
        row.hash = _hash(row_id, content)
        if self.task.options:
            row.options = self.task.options | row.options
        if samples == 1:
            return [row]
        hashes = [row.hash, *(_hash(row.hash, sample) for sample in range(2, samples + 1))]
        return [msgspec.structs.replace(row, sample=n, hash=h) for n, h in enumerate(hashes, start=1)]

    def check_fields(self, names: tuple[str, ...]) -> None:
        """Refuses an input if no prompt can be made from these, the fields of all its records."""
        found, template = ", ".join(f'"{name[:40]}"' for name in names[:_SHOWN_FIELDS]), self.task.template
        if template and (missing := template.missing(names)):
            needed = " and ".join(f'"{name}"' for name in missing)
            raise InputError(f"the template needs {needed}, but the fields are {found}", "missing_field")
        if not template and self.roles(names).keys.keys().isdisjoint(("prompt", "messages")):
            raise InputError(
                f'there is no "prompt" column or field, only {found}; use --template to make prompts',
                "missing_field",
            )

    def _roles(self, names: tuple[str, ...]) -> Roles:
        keys = {key: name for name in reversed(names) if (key := self.task.key_of(name))}
        keys |= {name: name for name in names if name in keys}  # "id" wins over "ID"
        return Roles(keys, tuple(name for name in names if name not in keys.values()))

    def _fill(self, row: Row, record: Record) -> int:
        """Returns the number of samples."""
        fields, template = record.fields, self.task.template
        roles = self.roles(tuple(fields))
        row.carried = {name: fields[name] for name in roles.carried}
        cells = ((key, fields[name]) for key, name in roles.keys.items())
        given = ((key, from_cell(key, c) if self._from_table else from_json(key, c)) for key, c in cells)
        # A table that is saved as JSON has null in its empty cells, and 64.0 for 64 in their columns.
        values = {key: whole(value) for key, value in given if value is not None}
        if type(values.get("id")) in (str, int):
            row.id = values["id"]
        elif template and "id" in roles.keys and "id" not in values:
            # An empty id cannot default to the record's number, which may be another record's id.
            row.id = values["id"] = f"row-{row.number}"
        if record.error:
            raise InputError(record.error[1], record.error[0])
        keys = _checked_beside_template(values) if template else convert(values, RowKeys)
        prompt = record.prompt if template else _own_prompt(keys, roles)
        row.id = row.number if keys.id is None else keys.id
        row.prompt = _with_system(prompt, keys, self.task.system)
        row.options = {key: getattr(keys, key) for key in values if key not in _NOT_OPTIONS}
        if keys.schema is not None:
            row.options["schema"] = bare_schema(keys.schema)
        return keys.n or self.task.samples


def _checked_beside_template(values: Fields) -> RowKeys:
    try:
        return convert(values, RowKeys)
    except InputError as error:
        raise InputError(f"{error}; if that field is data, list it in job.data", error.code) from None


def _own_prompt(keys: RowKeys, roles: Roles) -> Any:
    prompt = keys.prompt if keys.messages is None else keys.messages
    has_field = "prompt" in roles.keys or "messages" in roles.keys
    if not has_field or (keys.prompt is not None and keys.messages is not None):
        near = difflib.get_close_matches("prompt", roles.carried[:100], n=1, cutoff=0.8)
        hint = f'; it has "{near[0]}": did you mean "prompt"?' if near else ""
        raise InputError(f'a row needs either "prompt" or "messages"{hint}')
    if not prompt:
        raise InputError("the prompt is empty", "empty_prompt")
    return prompt


def _with_system(prompt: Any, keys: RowKeys, job_system: str | None) -> Any:
    """A row's own system message, as a key or among its messages, wins over the job's."""
    if not (system := keys.system or job_system):
        return prompt
    if keys.raw or (isinstance(prompt, list) and isinstance(prompt[0], int)):
        if keys.system:
            raise InputError("system cannot go with a raw text or token ids")
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not keys.system and messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _fill_from_batch_request(row: Row, record: Record) -> None:
    if record.error:
        raise InputError(record.error[1], record.error[0])
    if isinstance(record.fields.get("custom_id"), str):
        row.id = record.fields["custom_id"]
    keys = convert(record.fields, _BatchKeys)
    if keys.custom_id is None or keys.url is None or keys.body is None:
        raise InputError('a row of an OpenAI Batch file needs "custom_id", "url" and "body"')
    if keys.method.upper() != "POST":
        raise InputError('method must be "POST"')
    row.url, row.options = keys.url, keys.body


def _hash(row_id: object, content: object) -> str:
    """Stored results are matched by this, so a change needs a new version of the job's state."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode((row_id, content), enc_hook=str))
