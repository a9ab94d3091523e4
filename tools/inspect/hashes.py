"""`strata inspect hashes`: whether two runs gave the same bits."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from strata.pipeline import InputError
from strata.pipeline.display import say
from strata.tools.tables import print_table

_HOW_TO_HASH = "run with --set job.state_hash=true"


class _Error(Struct):
    code: str


class _ResultRow(Struct):
    id: str | int
    sample: int = 1
    tokens: list[int] | None = None
    state_hash: dict[str, str] = {}
    error: _Error | None = None

    def __post_init__(self) -> None:
        if self.tokens is None and self.error is None:
            raise ValueError("it has neither tokens nor an error")
        if self.sample > 1:
            self.id = f"{self.id} (sample {self.sample})"


def show_hashes(path: Path) -> None:
    rows = _read(path)
    if not any(row.state_hash for row in rows):
        raise InputError(f"{path} holds no state hashes; {_HOW_TO_HASH}")
    lines = [(row.id, part, digest) for row in rows for part, digest in row.state_hash.items()]
    print_table(("id", "part", "hash"), lines)


def compare_hashes(first: Path, second: Path) -> bool:
    """Rows are matched by id. Prints the first difference, and returns whether there is none."""
    ours, theirs = _by_id(first), _by_id(second)
    for row_id in ours | theirs:
        if row_id not in ours or row_id not in theirs:
            difference: str | None = f"only in {first if row_id in ours else second}"
        else:
            difference = next(_differences(ours[row_id], theirs[row_id]), None)
        if difference:
            print(f"row {row_id}: {difference}")
            return False
    hashed = sum(bool(row.state_hash) for row in ours.values())
    print(f"the same: tokens of {len(ours)} rows, state hashes of {hashed}")
    if not hashed:
        say(f"to compare the state too, {_HOW_TO_HASH}")
    return True


def _differences(ours: _ResultRow, theirs: _ResultRow) -> Iterator[str]:
    if ours.error != theirs.error:
        first, second = (f"error {row.error.code}" if row.error else "an answer" for row in (ours, theirs))
        yield f"{first} against {second}"
    pairs = itertools.zip_longest(ours.tokens or [], theirs.tokens or [], fillvalue="the end")
    for index, (our_token, their_token) in enumerate(pairs):
        if our_token != their_token:
            yield f"token {index} differs: {our_token} against {their_token}"
    for part in ours.state_hash | theirs.state_hash:
        our_hash, their_hash = (row.state_hash.get(part, "no hash") for row in (ours, theirs))
        if our_hash != their_hash:
            yield f"state {part} differs: {our_hash} against {their_hash}"


def _by_id(path: Path) -> dict[str | int, _ResultRow]:
    rows: dict[str | int, _ResultRow] = {}
    for row in _read(path):
        if rows.setdefault(row.id, row) is not row:
            raise InputError(f"{path} has the id {row.id} twice, so its rows cannot be matched")
    return rows


def _read(path: Path) -> list[_ResultRow]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            rows = [_parse(line, path, number) for number, line in enumerate(lines, start=1) if line.strip()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 (it may be UTF-16); save it as UTF-8") from None
    if not rows:
        raise InputError(f"{path} holds no rows")
    return rows


def _parse(line: str, path: Path, number: int) -> _ResultRow:
    try:
        return msgspec.json.decode(line, type=_ResultRow)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}, line {number}, is not a result row: {error}") from None
