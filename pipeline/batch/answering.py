"""Keeps an engine busy with rows, and hands back each outcome as soon as it is there."""

import itertools
import queue
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from datetime import datetime
from typing import Any

import msgspec

from strata.pipeline.batch.keys import to_request
from strata.pipeline.batch.outputs import result_rows
from strata.pipeline.batch.outputs.result_rows import Outcome
from strata.pipeline.batch.rows import Row
from strata.pipeline.engine import Engine
from strata.pipeline.protocols import base, errors, routes
from strata.pipeline.supervisor import RequestError
from strata.shm.errors import InputError, StrataError
from strata.workers.request import Request

_ROWS_PER_SLOT = 2  # so that a slot that comes free finds the next row tokenized
_SEED_MASK = 2**63 - 1

_Finish = Callable[[], Outcome]


def answer_rows(engine: Engine, rows: Iterable[Row], started: datetime) -> Generator[Outcome, None, None]:
    """A row that fails has an outcome too. If the engine fails, the finished rows come before its error."""
    finished: queue.SimpleQueue[_Finish] = queue.SimpleQueue()
    rows, limit = iter(rows), _ROWS_PER_SLOT * engine.spec.slots
    first = list(itertools.islice(rows, limit))
    with engine.together():  # or the first row would be prefilled before its common prefix is known
        for row in first:
            _start(engine, row, started, finished.put)
    in_flight = len(first)
    while True:
        while in_flight >= limit or not finished.empty():
            in_flight -= 1
            yield finished.get()()
        if (following := next(rows, None)) is None:
            break
        _start(engine, following, started, finished.put)
        in_flight += 1
    for _ in range(in_flight):
        yield finished.get()()


def _start(engine: Engine, row: Row, started: datetime, when_done: Callable[[_Finish], None]) -> None:
    if error := row.error:
        when_done(lambda: result_rows.failed(row, *error))
        return
    body, future = None, Future[Any]()
    try:
        if row.url is None:
            future = engine.submit(_seeded(engine, row, to_request(row.prompt, row.options, started.date())))
        else:
            body = routes.read_batch_row(row.url, row.options)
            future = body.submit(engine, today=started.date(), default_seed=_default_seed(row))
    except StrataError as refusal:
        future.set_exception(refusal)

    def finish() -> Outcome:
        try:
            result = future.result()
        except (InputError, RequestError) as refusal:
            if row.url is None:
                return result_rows.failed(row, refusal.code, str(refusal))
            return result_rows.responded(row, errors.status_of(refusal), errors.openai_error(refusal), [])
        if body is None:
            return result_rows.answered(row, result)
        stamp = base.Stamp(row.hash, int(started.timestamp()), base.model_name(engine.config))
        return result_rows.responded(row, 200, body.reply(result, stamp), result)

    future.add_done_callback(lambda _: when_done(finish))


def _seeded(engine: Engine, row: Row, request: Request) -> Request:
    """A row draws the same tokens whenever and wherever it runs, and each of its samples draws others."""
    seed = engine.config.sampling.seed if request.sampling.seed is None else request.sampling.seed
    seed = _default_seed(row) if seed is None else (seed + (row.sample or 1) - 1) & _SEED_MASK
    request.sampling = msgspec.structs.replace(request.sampling, seed=seed)
    return request


def _default_seed(row: Row) -> int:
    return int(row.hash, 16) >> 11  # 53 bits, which any JSON reader keeps exact
