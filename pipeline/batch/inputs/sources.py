"""Opens a job's input, and chooses the reader for its format."""

import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from strata.pipeline.batch.inputs import json_records
from strata.pipeline.batch.inputs.containers import Unpacked, unpack, unpacking
from strata.pipeline.batch.inputs.csv_records import Dialect, find_dialect, read_csv
from strata.pipeline.batch.inputs.folder import Folder
from strata.pipeline.batch.inputs.header import Wanted
from strata.pipeline.batch.inputs.text import check_text, decoded, read_plain, refuse_binary
from strata.pipeline.batch.records import Contents, Layout, Record, is_blank
from strata.pipeline.display import say
from strata.shm.errors import InputError

STANDARD_INPUT = Path("-")

_HEAD_CHARACTERS = 1 << 18
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[Wanted, str | None], Contents]  # given the encoding; call it inside `reading`
    path: Path | None = None
    folders: frozenset[Path] = frozenset()  # every folder whose files are prompts, with links resolved


def one_prompt(prompt: str) -> Source:
    return Source("--prompt", lambda *_: (Layout("text"), iter([Record(1, {"prompt": prompt})])))


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with contextlib.ExitStack() as files:
        with reading(name):
            if path != STANDARD_INPUT and path.is_dir():
                folder = Folder(path)
                source = Source(name, partial(_read_folder, folder), path, frozenset(folder.real_folders))
            else:
                unpacked = unpack(_open_seekable(path, files), path.name)
                source = Source(name, partial(_read_file, unpacked), None if path == STANDARD_INPUT else path)
        yield source


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Puts the input's name before every error."""
    try:
        with unpacking():
            yield
    except InputError as error:
        raise InputError(f"{name}: {error}", error.code) from None


def _open_seekable(path: Path, files: contextlib.ExitStack) -> IO[bytes]:
    """The start of a file is read twice, so a pipe is copied to a temporary file."""
    binary = sys.stdin.buffer if path == STANDARD_INPUT else files.enter_context(path.open("rb"))
    if path != STANDARD_INPUT and path.is_file():
        return binary
    if binary.isatty():
        say("type one prompt a line, and then Ctrl-D")
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(binary, copy)
    copy.flush()
    return copy


def _read_folder(folder: Folder, _: Wanted, encoding: str | None) -> Contents:
    return Layout("a prompt a file"), folder.records(encoding)


def _read_file(file: Unpacked, wanted: Wanted, encoding: str | None) -> Contents:
    # These two are imported late, since their libraries are slow to import.
    if file.kind == "parquet":
        from strata.pipeline.batch.inputs.parquet import read_parquet

        return read_parquet(file.open())
    if file.kind == "workbook":
        from strata.pipeline.batch.inputs.workbook import read_workbook

        return read_workbook(file.open(), wanted)
    return _read_text(file, wanted, encoding)


def _read_text(file: Unpacked, wanted: Wanted, encoding: str | None) -> Contents:
    """The suffix decides between JSON and a table. With any other suffix, the first lines do."""
    head = decoded(file.open(), encoding).read(_HEAD_CHARACTERS).lstrip("\ufeff")
    refuse_binary(head)
    text = decoded(file.open(), encoding)
    filled = [line.strip() for line in head.split("\n") if not is_blank(line)]
    mostly_objects = 2 * sum(line.startswith('{"') for line in filled) >= len(filled) > 0
    looks_like_json = file.suffix not in _TABLE_SUFFIXES and (_JSON_START.match(head) or mostly_objects)
    if filled and (file.suffix in _JSON_SUFFIXES or looks_like_json):
        if _is_document(filled):
            return Layout("JSON"), json_records.read_document(text)
        return Layout("JSON Lines"), json_records.read_lines(text)
    dialect = find_dialect(head, wanted)
    if dialect and (file.suffix in _TABLE_SUFFIXES or _is_plainly_a_table(dialect, filled[0], wanted)):
        if not dialect.header.fields:  # the encoding may be why the columns were not found
            check_text(head, "the file")
        return read_csv(text, dialect, wanted)
    return Layout("a prompt a line"), read_plain(text)


def _is_document(lines: list[str]) -> bool:
    """Whether a row may span lines, or share one. `["a"]` above other lines is only a bad row."""
    first = lines[0]
    if first.startswith("["):
        return len(lines) == 1 or not first.endswith("]")
    goes_on = first.startswith("{") and first.endswith(",") and len(lines) > 1 and lines[1].startswith('"')
    return first == "{" or goes_on


def _is_plainly_a_table(dialect: Dialect, first_line: str, wanted: Wanted) -> bool:
    """Prose may hold a column's name too, as in "Be brief, prompt, and polite"."""
    header = dialect.header
    if "prompt" not in wanted.fields:  # plain lines have no other field
        return header.fields > 0 or header.is_wide
    is_bare = " " not in first_line and header.headings[0] in first_line
    return header.fields > 0 and (header.fields + header.keys > 1 or is_bare)
