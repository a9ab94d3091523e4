"""An output that is a table. It is written whole, once every row has its result."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from strata.pipeline.batch.index import Index
from strata.pipeline.batch.inputs.header import MAX_COLUMNS
from strata.pipeline.batch.outputs.files import real_path, replacing, writing
from strata.pipeline.batch.outputs.table import MAX_SCHEMA_COLUMNS, Table
from strata.pipeline.batch.outputs.table_formats import MAX_WORKBOOK_ROWS, WRITERS
from strata.shm.errors import InputError

ROWS_SUFFIX = ".strata-rows"

_MAX_INPUT_COLUMNS = MAX_COLUMNS - 2 * MAX_SCHEMA_COLUMNS


class TableFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = real_path(path)
        self.rows_path = self.path.with_name(self.path.name + ROWS_SUFFIX)  # where the results collect
        self._suffix = path.suffix.lower()

    def check_size(self, index: Index) -> None:
        if len(index.fields) > _MAX_INPUT_COLUMNS:
            raise InputError(f"a table takes {_MAX_INPUT_COLUMNS:,} fields at most; name a .jsonl output")
        if self._suffix == ".xlsx" and index.rows > MAX_WORKBOOK_ROWS:
            raise InputError(
                f"a worksheet holds {MAX_WORKBOOK_ROWS:,} rows, and the job has {index.rows:,}; "
                "name a .csv or .parquet output"
            )

    def is_replaceable(self, own_digests: list[str]) -> bool:
        """Whether the path holds nothing, or only what the job wrote."""
        with writing(self.name):
            return not self.path.exists() or not self.path.stat().st_size or _digest(self.path) in own_digests

    def write(self, table: Table, before_replacing: Callable[[str], None]) -> None:
        """`before_replacing` gets the new file's digest. If it raises, the path stays as it was."""
        with writing(self.name), replacing(self.path) as file:
            WRITERS[self._suffix](table, file)
            file.flush()
            before_replacing(_digest(Path(file.name)))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
