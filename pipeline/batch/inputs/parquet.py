"""Reads records from a Parquet file, a few at a time."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from strata.pipeline.batch.records import Contents, Layout, Record
from strata.shm.errors import InputError

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def read_parquet(file: IO[bytes]) -> Contents:
    with _parsing():
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    types = {field.name: field.type for field in table.schema_arrow}
    if len(types) < len(table.schema_arrow):
        raise InputError("two columns have the same name")
    return Layout("Parquet", {name: name for name in types}, arrow_types=types), _records(table)


def _records(table: Any) -> Iterator[Record]:
    with _parsing():
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Record(number, fields)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot read it as Parquet: {error}") from None
