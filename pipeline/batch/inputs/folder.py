"""Reads a folder with one prompt in each file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from strata.pipeline.batch.inputs.containers import unpack, unpacking
from strata.pipeline.batch.inputs.text import check_text, decoded, refuse_binary
from strata.pipeline.batch.records import MAX_ROW_CHARACTERS, Record, too_large
from strata.shm.errors import InputError

_NOT_A_PROMPT = re.compile(r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini", re.IGNORECASE)


class Folder:
    """Follows links to folders, except one that leads back to a folder above it."""

    def __init__(self, root: Path) -> None:
        self.real_folders: set[Path] = set()
        self._root = root
        self._names = sorted(self._list(Path(), frozenset()))

    def records(self, encoding: str | None) -> Iterator[Record]:
        for name in self._names:
            fields = {"id": os.fsencode(name).decode(errors="backslashreplace")}
            try:
                yield Record(1, fields | {"prompt": _read(self._root / name, encoding)})
            except InputError as error:
                yield Record.broken(1, error, fields)

    def _list(self, relative: Path, above: frozenset[Path]) -> Iterator[str]:
        real = (self._root / relative).resolve()
        if any(folder.is_relative_to(real) for folder in above):
            return
        self.real_folders.add(real)
        for entry in list(os.scandir(real)):
            if os.path.isdir(entry):  # noqa: PTH112  (never raises)
                if not entry.name.startswith("."):
                    yield from self._list(relative / entry.name, above | {real})
            elif not _NOT_A_PROMPT.fullmatch(entry.name):
                yield str(relative / entry.name)


def _read(path: Path, encoding: str | None) -> str:
    with unpacking():
        if not path.is_file():
            raise InputError("this is not a regular file")
        with path.open("rb") as file:
            unpacked = unpack(file, path.name)
            if unpacked.kind != "text":
                raise InputError("the file is a table, not one prompt; give it to --prompts by itself")
            prompt = decoded(unpacked.open(), encoding).read(MAX_ROW_CHARACTERS + 1)
    if len(prompt) > MAX_ROW_CHARACTERS:
        raise too_large()
    refuse_binary(prompt)
    check_text(prompt, "the file")
    return prompt.rstrip()
