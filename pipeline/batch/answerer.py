"""The class that Ray Data's `map_batches` takes. It needs no Ray itself."""

from collections.abc import Mapping
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.pipeline.batch.answering import answer_rows
from strata.pipeline.batch.ordering import by_prefix
from strata.pipeline.batch.records import Record
from strata.pipeline.batch.rows import RowMaker
from strata.pipeline.batch.task import Task
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine

Batch = Mapping[str, NDArray[Any]]


class Answerer:
    """Holds one engine. Each row of a batch is a record, and all its columns pass through."""

    def __init__(
        self,
        config: Config | str | Path | None = None,
        overrides: Mapping[str, object] | None = None,
        today: date | None = None,
    ) -> None:
        config = Config.load(config, overrides)
        self._started = datetime.combine(today or date.today(), time())
        self._maker = RowMaker(Task.load(config.job))
        self._engine = Engine(config, batch_job=True)

    def __call__(self, batch: Batch) -> Batch:
        self._maker.check_fields(tuple(batch))
        # Neither the default id nor the line may depend on the row's position, which Ray's batching decides.
        cells = zip(*batch.values(), strict=True)
        records = (Record(0, dict(zip(batch, map(_plain, values), strict=True))) for values in cells)
        rows, positions = [], list[int]()
        for position, record in enumerate(self._maker.prepared(records)):
            for row in self._maker.rows(0, record):
                row.number, row.carried = len(positions), {}
                rows.append(row)
                positions.append(position)
        outcomes = answer_rows(self._engine, by_prefix(rows), self._started)
        lines = [outcome.line for outcome in sorted(outcomes, key=lambda outcome: outcome.number)]
        results = [msgspec.json.decode(line) for line in lines]
        # Strings throughout, so that every batch has the same schema whether or not a row failed.
        columns = {
            "generated_text": [result.get("text", "") for result in results],
            "error": [result["error"]["message"] if "error" in result else "" for result in results],
            "result": [line.decode().rstrip() for line in lines],
        }
        passed = {
            name: column[positions] if len(positions) > len(column) else column
            for name, column in batch.items()
        }
        return passed | {name: np.array(values, dtype=object) for name, values in columns.items()}


def _plain(value: Any) -> Any:
    """Undoes what Arrow and NumPy do to columns with gaps, which they fill with null fields and NaN."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return None if isinstance(value, float) and np.isnan(value) else value
