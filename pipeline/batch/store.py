"""A job's files: its result rows, its state and perhaps a table. It replaces only what it wrote itself."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from strata.model.gguf.reader import GgufFile
from strata.pipeline import display
from strata.pipeline.batch import settings
from strata.pipeline.batch.index import Index
from strata.pipeline.batch.outputs.files import real_path
from strata.pipeline.batch.outputs.result_file import Line, ResultFile, ResultStream
from strata.pipeline.batch.outputs.result_rows import Written
from strata.pipeline.batch.outputs.table import Table
from strata.pipeline.batch.outputs.table_file import TableFile
from strata.pipeline.batch.outputs.table_formats import WRITERS
from strata.pipeline.batch.settings import Limits, Settings
from strata.pipeline.batch.state import JobState, migrate, read_state, state_path, write_state
from strata.shm.errors import InputError, StrataError

# Names that promise a format which a job does not write.
_OTHER_SUFFIXES = (".xls", ".xlsm", ".ods", ".arrow", ".feather", ".gz", ".bz2", ".xz", ".zst", ".zip")


@dataclass
class Counts:
    done: int = 0
    failed: int = 0
    cut_off: int = 0
    outdated: set[int] = field(default_factory=set)  # the numbers of the job's own lines that must go


class Store:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.state: JobState | None = None  # None until a new job begins
        self.table = TableFile(path) if path.suffix.lower() in WRITERS else None
        self._state_path = state_path(real_path(path))
        self._limits = Limits({}, {})
        self._has_outdated = self._starts_over = False
        self._is_finished = False  # the job's last table held all of its results
        rows_path = self.table.rows_path if self.table else path
        # Version 1 wrote JSON Lines under any name. `begin` moves such rows out of the table's way.
        has_rows_in_place = path.exists() and not rows_path.exists() and self._is_version_1()
        self.results = ResultFile(path if has_rows_in_place else rows_path)

    def load(self, open_model: Callable[[], GgufFile], now: Settings) -> None:
        """Reads the state of an earlier run, if there are results to resume."""
        saved = self._saved_state()
        own_tables = saved.tables if saved else []
        self._is_finished = bool(self.table and saved and saved.tabled_bytes == self.results.size)
        if self.table and self.results.path != self.table.path and not self.table.is_replaceable(own_tables):
            raise InputError(_foreign_table(self.name, was_own=bool(own_tables)))
        if saved is None:
            if Path(self.name).suffix.lower() in _OTHER_SUFFIXES:
                raise InputError(f"cannot write {self.name}: name a .jsonl, {', '.join(WRITERS)} file")
            return
        model = open_model()
        saved, identity = migrate(saved, model), saved.model.found_in(model)
        if self._table_was_deleted and not (identity and settings.is_same(saved, now)):
            display.say(f"{self.name} is gone and the settings have changed, so the job starts over")
            self._starts_over = True
        elif not identity:
            raise self._refusal(f"the model is not the {saved.model.source} that began the job")
        else:
            self.state = replace(saved, model=identity)

    def resume(self, index: Index, now: Settings) -> Counts:
        """Enters the results that still hold into the index. Writes nothing."""
        if self.table:
            self.table.check_size(index)
        if self.state is None:
            return Counts()
        if changes := settings.changes(self.state, now):
            raise self._refusal("; ".join(changes))
        self._limits = Limits.of(self.state, now)
        try:
            counts = self._scan(index)
        except InputError as error:
            raise self._refusal(str(error)) from None
        self._has_outdated = bool(counts.outdated)
        return counts

    def begin(self, state: JobState, index: Index) -> None:
        """The first write. It drops outdated rows before it saves new limits, or a crash would keep them."""
        if self._starts_over:
            self.results.clear()
        if self._has_outdated:  # they are looked for again, as the file may have changed since
            self.verify(index)
        if self.table and self.results.path == self.table.path:
            self.results.move(self.table.rows_path)
        self._save(replace(state, settings=state.settings | self._limits.changed))
        self._limits = Limits({}, {})
        self._is_finished = self._starts_over = self._has_outdated = False

    def verify(self, index: Index) -> Counts:
        """Reads back what is at the path now, so that the counts are those of the file."""
        self.results.sync()
        try:
            while (counts := self._scan(index)).outdated:
                self.results.drop(counts.outdated)
        except InputError as error:
            raise StrataError(f"the output was changed while the job ran: {error}") from None
        return counts

    def write_table(self, index: Index) -> None:
        """Call `verify` first: it notes where each row's result lies in the file."""
        if (table := self.table) is None or (state := self.state) is None:
            return
        digests = []

        def before_replacing(digest: str) -> None:
            if not table.is_replaceable(state.tables):
                raise StrataError(_foreign_table(self.name, was_own=True))
            digests.append(digest)
            self._save(replace(state, tables=[*state.tables, digest]))  # a kill may leave either file

        table.write(Table(index, self.results.read), before_replacing)
        self._save(replace(state, tables=digests, tabled_bytes=self.results.size))

    def close(self) -> None:
        self.results.close()

    def _scan(self, index: Index) -> Counts:
        counts, limits, may_drop = Counts(), self._limits, self._table_was_deleted
        index.forget_results()
        for line in self.results.lines():
            if (row := line.row) is None:
                counts.outdated.add(line.number)
                continue
            known = index.find(row.id, row.sample, row.hash)
            if isinstance(known, str):
                if not row.error and not may_drop:
                    raise self._bad_row(line, row, known)
                counts.outdated.add(line.number)  # its record was corrected or removed
            elif limits.changed and limits.reruns(row, known.max_tokens):
                counts.outdated.add(line.number)
            elif limits.changed and (change := limits.broken_by(row, known.max_tokens)):
                raise self._bad_row(line, row, f"is too long, since {change}")
            elif not index.add_result(known.number, line.offset, line.length):
                raise self._bad_row(line, row, "has two results")
            elif known.number <= index.total:
                counts.done += not row.error
                counts.failed += bool(row.error)
                counts.cut_off += row.cut_off
        return counts

    def _saved_state(self) -> JobState | None:
        if not self.results.size:
            return None
        if not self._state_path.exists():
            raise InputError(
                f"the output, {self.results.name}, is not empty, and no {self._state_path.name} lies "
                "beside it to resume from; remove it or name another file"
            )
        return read_state(self._state_path)

    def _is_version_1(self) -> bool:
        return self._state_path.exists() and read_state(self._state_path).version == 1

    @property
    def _table_was_deleted(self) -> bool:
        """Deleting the output is how one starts over. But while a job is under way, no table exists yet."""
        return bool(self._is_finished and self.table and not self.table.path.exists())

    def _save(self, state: JobState) -> None:
        write_state(state, self._state_path)
        self.state = state

    def _bad_row(self, line: Line, row: Written, problem: str) -> InputError:
        row_id = msgspec.json.encode(row.id).decode()[:100]
        return InputError(
            f"the row with the id {row_id} {problem}; see line {line.number} of {self.results.name}"
        )

    def _refusal(self, cause: str) -> InputError:
        path = self.name if self._is_finished else self.results.name
        remedy = f"Undo the change, name another output, or delete {path} to start over"
        return InputError(f"cannot resume {self.name}: {cause}. {remedy}", "job_changed")


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[Store | ResultStream]:
    with contextlib.ExitStack() as files:
        output: Store | ResultStream
        try:
            if path is None or path == Path("-"):
                output = ResultStream(sys.stdout.buffer, "standard output")
            elif path.exists() and not path.is_file():
                output = ResultStream(files.enter_context(path.open("ab", buffering=0)), str(path))
            else:
                output = files.enter_context(contextlib.closing(Store(path)))
        except OSError as error:
            raise InputError(f"cannot write the output to {path}: {error.strerror}") from None
        yield output


def _foreign_table(name: str, was_own: bool) -> str:
    if was_own:
        return f"{name} is not as this job left it; move it away, and the same command writes a new one"
    return f"the output, {name}, exists, and this job did not write it; remove it or name another file"
