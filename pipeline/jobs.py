"""Batch jobs: prompt rows in, result rows out, in the same order."""

import collections
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from strata.pipeline.engine import Engine
from strata.pipeline.results import Result
from strata.pipeline.rows import BadRow, Row
from strata.pipeline.supervisor import RequestError
from strata.shm.errors import InputError, StrataError

_ROWS_PER_SLOT = 8  # read ahead, so that the slots stay full while one long answer holds up the output


@dataclass
class Summary:
    done: int = 0
    failed: int = 0
    completion_tokens: int = 0


@contextlib.contextmanager
def open_output(path: Path | None, prompts: Path | None = None) -> Iterator[BinaryIO]:
    """Standard output, or a file that holds nothing yet."""
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        if prompts and path.is_file() and path.samefile(prompts):
            raise InputError(f"the output, {path}, is the prompts file itself")
        output = path.open("ab")
    except OSError as error:
        raise InputError(f"cannot write the output to {path}: {error.strerror}") from None
    try:
        if os.fstat(output.fileno()).st_size:
            raise InputError(f"the output, {path}, is not empty; remove it or name another file")
        yield output
    finally:
        with contextlib.suppress(OSError):  # every row was flushed, so a failure here is already reported
            output.close()


def run_job(engine: Engine, rows: Iterable[Row | BadRow], output: BinaryIO) -> Summary:
    """A row that fails becomes an error row. Only a failure of the engine or of the output raises."""
    summary = Summary()
    in_flight: collections.deque[tuple[Row | BadRow, Future[Result]]] = collections.deque()
    for row in rows:
        in_flight.append((row, _submit(engine, row)))
        while in_flight and (in_flight[0][1].done() or len(in_flight) >= _ROWS_PER_SLOT * engine.spec.slots):
            _write(output, _outcome(*in_flight.popleft(), summary))
    while in_flight:
        _write(output, _outcome(*in_flight.popleft(), summary))
    return summary


def _submit(engine: Engine, row: Row | BadRow) -> Future[Result]:
    try:
        if isinstance(row, BadRow):
            raise row.error
        return engine.submit(row.prompt, **row.options)
    except StrataError as error:  # waits its turn, so that the rows before it are still written
        failed: Future[Result] = Future()
        failed.set_exception(error)
        return failed


def _outcome(row: Row | BadRow, future: Future[Result], summary: Summary) -> dict[str, object]:
    try:
        result = future.result()
    except (InputError, RequestError) as error:
        summary.failed += 1
        return {"id": row.id, "error": {"code": error.code, "message": str(error), "line": row.line}}
    summary.done += 1
    summary.completion_tokens += result.usage.completion_tokens
    fields = ("text", "tokens", "finish_reason", "usage", "lookups", "seed", "state_hash")
    return {"id": row.id} | {name: value for name in fields if (value := getattr(result, name)) is not None}


def _write(output: BinaryIO, row: dict[str, object]) -> None:
    try:
        output.write(msgspec.json.encode(row) + b"\n")
        output.flush()
    except BrokenPipeError:
        raise  # the reader has seen enough, which needs no message
    except OSError as error:
        raise StrataError(f"cannot write the result of row {row['id']}: {error.strerror}") from None
