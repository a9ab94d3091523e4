"""Reads records from a Parquet file, a few at a time."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from strata.pipeline.batch.records import Contents, Layout, Record
from strata.shm.errors import InputError

_BATCH_ROWS = 16  # few, since a small file can unpack to rows of many megabytes each
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def read_parquet(file: IO[bytes]) -> Contents:
    with _parsing():
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        ranges = _pandas_ranges(table)
    types = {field.name: field.type for field in table.schema_arrow}
    if len(types) < len(table.schema_arrow):
        raise InputError("two columns have the same name")
    columns = {name: name for name in (*ranges, *types)}
    return Layout("Parquet", columns, arrow_types=types), _records(table, ranges)


def _pandas_ranges(table: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers, such as ids, only as a note in the metadata."""
    indexes = (table.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    named = (index for index in indexes if isinstance(index, dict) and index.get("name"))
    ranges = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in named}
    return {name: values for name, values in ranges.items() if len(values) == table.metadata.num_rows}


def _records(table: Any, ranges: dict[str, range]) -> Iterator[Record]:
    with _parsing():
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        for number, fields in enumerate(row for batch in batches for row in _rows(batch)):
            yield Record(number + 1, {name: values[number] for name, values in ranges.items()} | fields)


def _rows(batch: Any) -> Any:
    """A 32-bit 0.1 goes through its text, or it would become 0.10000000149011612."""
    columns = [c.cast("string").cast("float64") if c.type == pyarrow.float32() else c for c in batch.columns]
    return pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"cannot read it as Parquet: {error}") from None
