"""A job's records and rows, and which of them have a result. They live in a temporary database."""

import contextlib
import itertools
import pickle
import sqlite3
from collections.abc import Generator, Iterator
from typing import NamedTuple

import msgspec

from strata.pipeline import config
from strata.pipeline.batch.inputs.header import MAX_COLUMNS
from strata.pipeline.batch.inputs.sources import Source, reading
from strata.pipeline.batch.records import Fields, Record
from strata.pipeline.batch.rows import Row, RowMaker, is_batch_request
from strata.pipeline.batch.task import Task
from strata.shm.errors import InputError, StrataError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE records (number INTEGER PRIMARY KEY, line INTEGER, pickled BLOB);
    CREATE TABLE rows (
        number INTEGER PRIMARY KEY, record INTEGER, sample INTEGER, key BLOB UNIQUE, hash TEXT,
        max_tokens INTEGER, has_schema INTEGER
    );
    CREATE TABLE results (row INTEGER PRIMARY KEY, offset INTEGER, length INTEGER);
"""


class KnownRow(NamedTuple):
    number: int
    max_tokens: int | None  # if the row sets it


class Answered(NamedTuple):
    fields: Fields
    has_schema: bool
    offset: int  # of its result in the file
    length: int


class Index:
    def __init__(self, source: Source, task: Task, job: config.Job) -> None:
        """Reads up to `job.limit` records. Refuses an empty input, a missing field and an id twice."""
        self.name = source.name
        self._source, self._task, self._job = source, task, job
        self._database = sqlite3.connect("", check_same_thread=False)  # SQLite unlinks its file at once
        with _temporary_file():
            self._database.executescript(_SCHEMA)
        self._read(job.limit)

    def find(self, row_id: str | int | None, sample: int | None, row_hash: str) -> KnownRow | str:
        """The row that a result belongs to, or else what became of it."""
        query = "SELECT number, max_tokens, hash, record FROM rows WHERE key IN (?, ?, ?)"
        keys = (_key(row_id, sample), _key(_respelled(row_id), sample), row_hash)
        with _temporary_file():
            found = self._database.execute(query, keys).fetchall()
            for number, max_tokens, known_hash, _ in found:
                if known_hash == row_hash:
                    return KnownRow(number, max_tokens)
            if not self._is_complete:  # an earlier run may have gone past this run's limit
                self._read(None)
                return self.find(row_id, sample, row_hash)
            if found:
                return f"has changed (line {self._line(found[0][3])} of {self.name})"
        return f"is no longer in {self.name}"

    def forget_results(self) -> None:
        with _temporary_file():
            self._database.execute("DELETE FROM results")

    def add_result(self, row: int, offset: int, length: int) -> bool:
        """False if the row has a result already."""
        with _temporary_file():
            added = self._database.execute(
                "INSERT OR IGNORE INTO results VALUES (?, ?, ?)", (row, offset, length)
            )
        return added.rowcount == 1

    def pending(self) -> Generator[Row, None, None]:
        """The rows that are to run and have no result, in the input's order."""
        query = """
            SELECT rows.number, record, sample, pickled FROM rows JOIN records ON records.number = record
            WHERE rows.number <= ? AND NOT EXISTS (SELECT 1 FROM results WHERE row = rows.number)
            ORDER BY rows.number
        """
        made, rows = 0, list[Row]()
        with _temporary_file():
            for number, record, sample, pickled in self._database.execute(query, (self.total,)):
                if record != made:
                    made, rows = record, self.maker.rows(record, Record(*pickle.loads(pickled)))
                row = rows[sample - 1]
                row.number = number
                if row.id is None and not self.maker.openai:
                    row.id = record if self._record_with(record) is None else f"row-{record}"
                yield row

    def answered(self) -> Iterator[Answered]:
        """The rows that have a result, in the input's order."""
        query = """
            SELECT pickled, has_schema, offset, length
            FROM results JOIN rows ON rows.number = row JOIN records ON records.number = record ORDER BY row
        """
        with _temporary_file():
            for pickled, *rest in self._database.execute(query):
                yield Answered(pickle.loads(pickled)[1], *rest)

    def close(self) -> None:
        self._database.close()

    def _read(self, count: int | None) -> None:
        """Reads this many records from the start, or all."""
        task = self._task
        self._is_complete = count is None
        self.records = self.rows = 0
        self.total = 0  # the rows that are to run: those of the first `limit` records
        self.broken = 0
        self.first_broken: Row | None = None
        with _temporary_file(), reading(self.name):
            self._database.executescript("DELETE FROM records; DELETE FROM rows")
            self.layout, records = self._source.read(task.wanted(self._job.sheet), self._job.encoding)
            is_table = self.layout.columns is not None
            self.fields = dict.fromkeys(self.layout.columns or ())  # of all records, in order of appearance
            self.maker = RowMaker(task, from_table=is_table)
            if is_table:
                self.maker.check_fields(tuple(self.fields))
            elif not task.template:
                self.maker.openai, records = _starts_with_batch_request(records)
            if self.maker.openai and (task.system or task.options or task.samples > 1):
                raise InputError(
                    "an OpenAI Batch file takes no system, schema, tools, thinking or n from the job"
                )
            for number, record in enumerate(self.maker.prepared(itertools.islice(records, count)), start=1):
                self._add(number, record)
            if not self.rows:
                raise InputError("it holds no prompts")
            if self.fields and not self.maker.openai:
                self.maker.check_fields(tuple(self.fields))
            if task.template and self.broken == self.total and (row := self.first_broken) and row.error:
                raise InputError(f"no row can run; on line {row.line}: {row.error[1]}", row.error[0])

    def _add(self, number: int, record: Record) -> None:
        pickled = pickle.dumps(msgspec.structs.astuple(record))  # keeps dates and decimals
        self._database.execute("INSERT INTO records VALUES (?, ?, ?)", (number, record.line, pickled))
        if len(self.fields) <= MAX_COLUMNS and not record.fields.keys() <= self.fields.keys():
            self.fields.update(dict.fromkeys(record.fields))
        self.records = number
        is_wanted = self._job.limit is None or number <= self._job.limit
        for row in self.maker.rows(number, record):
            self._add_row(number, row)
            self.total += is_wanted
            if row.error and is_wanted:
                self.broken += 1
                self.first_broken = self.first_broken or row

    def _add_row(self, record: int, row: Row) -> None:
        self.rows += 1
        key = row.hash if row.id is None else _key(row.id, row.sample)
        max_tokens = row.options.get("max_completion_tokens") or row.options.get("max_tokens")
        if not (isinstance(max_tokens, int) and 0 < max_tokens < 2**31):  # OpenAI's bodies are checked later
            max_tokens = None
        values = (self.rows, record, row.sample or 1, key, row.hash, max_tokens, "schema" in row.options)
        try:
            self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        except sqlite3.IntegrityError:
            hint = " (a row without an id has its number as one)" if row.id == record else ""
            raise InputError(
                f"it has the id {_key(row.id, None).decode()[:100]} twice, on lines "
                f"{self._line(self._record_with(row.id))} and {row.line}{hint}. "
                """If that field need not be unique, use --set 'job.data=["id"]'""",
                "duplicate_id",
            ) from None

    def _record_with(self, row_id: object) -> int | None:
        found = self._database.execute(
            "SELECT record FROM rows WHERE key = ?", (_key(row_id, None),)
        ).fetchone()
        return found[0] if found else None

    def _line(self, record: int | None) -> int:
        return int(
            self._database.execute("SELECT line FROM records WHERE number = ?", (record,)).fetchone()[0]
        )


def _starts_with_batch_request(records: Iterator[Record]) -> tuple[bool, Iterator[Record]]:
    """Looks at the first record that can be read, and returns all records again."""
    head = []
    for record in itertools.islice(records, 1000):
        head.append(record)
        if not record.error:
            break
    return bool(head) and is_batch_request(head[-1].fields), itertools.chain(head, records)


def _key(row_id: object, sample: int | None) -> bytes:
    """Bytes, and so never equal to the hash that stands in for a missing id."""
    return msgspec.json.encode((row_id, sample) if sample and sample > 1 else row_id)


def _respelled(row_id: str | int | None) -> object:
    """7 for "7", and "7" for 7: an id changes its type when the input is saved in another format."""
    if isinstance(row_id, str):
        return int(row_id) if row_id.isdecimal() and len(row_id) < 19 else row_id
    return str(row_id)


@contextlib.contextmanager
def _temporary_file() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StrataError(f"cannot keep the job's rows in a temporary file (see TMPDIR): {error}") from None
