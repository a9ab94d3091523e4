"""Which rows a job has and which of them are done. It lives in a temporary database, not in memory."""

import contextlib
import sqlite3
from collections.abc import Iterator

import msgspec

from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.sources import Source
from strata.shm.errors import InputError, StrataError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32768;
    CREATE TABLE rows (number INTEGER PRIMARY KEY, key BLOB UNIQUE, line INTEGER, hash TEXT, done INTEGER);
"""


class Index:
    def __init__(self, source: Source) -> None:
        """Reads every row once, and refuses a source without rows or with an id twice."""
        self.total = 0
        self.broken = 0
        self.first_broken: Row | None = None
        self._openai = False
        self._source = source
        self._database = sqlite3.connect("", check_same_thread=False)  # SQLite unlinks its file at once
        self._database.executescript(_SCHEMA)
        with _temporary_files():
            for row in source.rows():
                self._add(row)
        if not self.total:
            raise InputError(f"{source.name} holds no prompts")

    def claim(self, row_id: object, row_hash: str) -> str | None:
        """Marks the row of a result as done. Returns what is wrong, if there is no such row."""
        query = "SELECT number, line, hash, done FROM rows WHERE key IN (?, ?)"
        with _temporary_files():
            found = self._database.execute(query, (_key(row_id), row_hash)).fetchall()
            for number, _, known_hash, done in found:
                if known_hash == row_hash:
                    self._database.execute("UPDATE rows SET done = 1 WHERE number = ?", (number,))
                    return "has two results" if done else None
        if found:
            return f"has changed (line {found[0][1]} of {self._source.name})"
        return f"is no longer in {self._source.name}"

    def pending(self) -> Iterator[Row]:
        """Reads the source again, for the rows that are not done."""
        with _temporary_files():
            rows = self._source.rows()
            query = "SELECT line, hash, done FROM rows ORDER BY number"
            for line, row_hash, done in self._database.execute(query):
                row = next(rows, None)
                if row is None or row.hash != row_hash:
                    raise StrataError(f"{self._source.name} changed while the job ran, at line {line}")
                if not done:
                    if row.id is None and not self._openai:
                        taken = self._line_of(row.number) is not None
                        row.id = f"row-{row.number}" if taken else row.number
                    yield row

    def close(self) -> None:
        self._database.close()

    def _add(self, row: Row) -> None:
        key = row.hash if row.id is None else _key(row.id)
        try:
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, 0)", (row.number, key, row.line, row.hash)
            )
        except sqlite3.IntegrityError:
            hint = " (a row without an id has its number as one)" if isinstance(row.id, int) else ""
            raise InputError(
                f"{self._source.name} has the id {_key(row.id).decode()[:100]} twice, "
                f"on lines {self._line_of(row.id)} and {row.line}{hint}",
                "duplicate_id",
            ) from None
        self.total, self._openai = row.number, row.url is not None
        if row.error:
            self.broken += 1
            self.first_broken = self.first_broken or row

    def _line_of(self, row_id: object) -> int | None:
        found = self._database.execute("SELECT line FROM rows WHERE key = ?", (_key(row_id),)).fetchone()
        return found[0] if found else None


def _key(row_id: object) -> bytes:
    """Bytes, and so never equal to the hash that stands in for a missing id."""
    return msgspec.json.encode(row_id)


@contextlib.contextmanager
def _temporary_files() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StrataError(f"cannot keep the list of rows in a temporary file: {error}") from None
