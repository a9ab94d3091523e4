"""Opens a job's prompts and tells which format they are in."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn, TextIO

from strata.pipeline.batch import json_rows, rows, tables
from strata.pipeline.batch.rows import Entry, Row
from strata.pipeline.batch.text import decoded, is_blank, prompt_entry, read_plain
from strata.pipeline.display import say
from strata.shm.errors import InputError

STANDARD_INPUT = Path("-")

_HEAD_CHARACTERS = 1 << 16
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_NOT_A_PROMPT = re.compile(r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    format: str
    entries: Callable[[], Iterator[Entry]]  # from the start, each time
    path: Path | None = None

    def rows(self) -> Iterator[Row]:
        with _reading(self.name):
            first = next((values for _, values in self.entries() if isinstance(values, dict)), {})
            openai = rows.is_batch_request(first)
            for number, entry in enumerate(self.entries(), start=1):
                yield rows.make_row(number, entry, openai)


def one_prompt(prompt: str) -> Source:
    return Source("--prompt", "text", lambda: iter([prompt_entry(1, prompt)]))


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """The file stays open, so that an editor that replaces it does not disturb the job."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with contextlib.ExitStack() as files:
        with _reading(name):
            if path != STANDARD_INPUT and path.is_dir():
                source = Source(name, "a prompt a file", partial(_read_files, path, _list_files(path)), path)
            else:
                binary = _open_seekable(path, files)
                source = _file_source(name, path, files.enter_context(decoded(binary)))
        yield source


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the prompts in {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name} has a BOM, but is not valid {error.encoding}: {error.reason}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}", error.code) from None


def _open_seekable(path: Path, files: contextlib.ExitStack) -> BinaryIO:
    """A job reads its prompts twice, so those from a pipe wait in a temporary file."""
    binary = sys.stdin.buffer if path == STANDARD_INPUT else files.enter_context(path.open("rb"))
    if path != STANDARD_INPUT and path.is_file():
        return binary
    if binary.isatty():
        say("type one prompt a line, and then Ctrl-D")
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(binary, copy)
    copy.seek(0)
    return copy


def _file_source(name: str, path: Path, text: TextIO) -> Source:
    format_name, read = _choose_reader(text.read(_HEAD_CHARACTERS), path.suffix.lower())

    def entries() -> Iterator[Entry]:
        text.seek(0)
        return read(text)

    return Source(name, format_name, entries, None if path == STANDARD_INPUT else path)


def _choose_reader(head: str, suffix: str) -> tuple[str, Callable[[TextIO], Iterator[Entry]]]:
    """The name decides between JSON and a table. With any other name, the first lines do."""
    lines = head.split("\n")
    filled = [line.strip() for line in lines if not is_blank(line)]
    mostly_objects = 2 * sum(line.startswith('{"') for line in filled) >= len(filled) > 0
    looks_like_json = suffix not in _TABLE_SUFFIXES and (_JSON_START.match(head) or mostly_objects)
    if filled and (suffix in _JSON_SUFFIXES or looks_like_json):
        if _is_document(filled):
            return "JSON", json_rows.read_document
        return "JSON Lines", json_rows.read_lines
    header = tables.find_header(lines)
    if header and (suffix in _TABLE_SUFFIXES or _is_plainly_a_header(header, lines)):
        if header.ignored:
            say(f"these columns are not used: {', '.join(header.ignored)}")
        return "a table", partial(tables.read_table, header=header)
    if filled and suffix in _TABLE_SUFFIXES:
        raise InputError(
            f'none of the first {tables.HEADER_LINES} lines is a header with a "prompt" column; '
            f"the file begins with {filled[0][:80]!r}"
        )
    return "a prompt a line", read_plain


def _is_document(lines: list[str]) -> bool:
    """Whether a row may span lines, or share one. `["a"]` above other lines is only a bad row."""
    first = lines[0]
    if first.startswith("["):
        return len(lines) == 1 or not first.endswith("]")
    goes_on = first.startswith("{") and first.endswith(",") and len(lines) > 1 and lines[1].startswith('"')
    return first == "{" or goes_on


def _is_plainly_a_header(header: tables.Header, lines: list[str]) -> bool:
    """Prose may hold the word too, as in "Be brief, prompt, and polite"."""
    is_first = all(map(is_blank, lines[: header.line - 1]))
    known = len(header.names) - len(header.ignored) - header.names.count("")
    return known > 1 or (is_first and " " not in lines[header.line - 1].strip())


def _list_files(folder: Path) -> list[str]:
    def fail(error: OSError) -> NoReturn:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        place = Path(parent).relative_to(folder)
        names += [str(place / name) for name in files if not _NOT_A_PROMPT.fullmatch(name)]
    return sorted(names)


def _read_files(folder: Path, names: list[str]) -> Iterator[Entry]:
    for name in names:
        row_id = os.fsencode(name).decode(errors="backslashreplace")
        try:
            _, values = prompt_entry(1, _read_file(folder / name))
        except InputError as error:
            values = error
        yield 1, rows.Broken(values, row_id) if isinstance(values, InputError) else {"id": row_id, **values}


def _read_file(path: Path) -> str | None:
    try:
        if not path.is_file():
            raise InputError("this is not a regular file")
        with path.open("rb") as binary, decoded(binary) as text:
            prompt = text.read(rows.MAX_ROW_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"the file is not valid {error.encoding}", "invalid_encoding") from None
    return prompt.rstrip() if len(prompt) <= rows.MAX_ROW_CHARACTERS else None
