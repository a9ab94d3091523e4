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
from strata.pipeline.batch.rows import Row, RowKeys, make_row
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.shm.errors import InputError

Batch = Mapping[str, NDArray[Any]]


class Answerer:
    """Holds one engine. Columns with the names of a prompt row's keys make the rows; others pass through."""

    def __init__(
        self,
        config: Config | str | Path | None = None,
        overrides: Mapping[str, object] | None = None,
        today: date | None = None,
    ) -> None:
        self._started = datetime.combine(today or date.today(), time())
        self._engine = Engine(config, overrides)

    def __call__(self, batch: Batch) -> Batch:
        if "prompt" not in batch and "messages" not in batch:
            raise InputError(f'a batch needs a "prompt" or "messages" column, and has {", ".join(batch)}')
        keys = [key for key in batch if key in RowKeys.__struct_fields__]
        cells = zip(*(batch[key] for key in keys), strict=True)
        rows = [_row(number, dict(zip(keys, row, strict=True))) for number, row in enumerate(cells)]
        outcomes = answer_rows(self._engine, by_prefix(rows), self._started)
        lines = [outcome.line for outcome in sorted(outcomes, key=lambda outcome: outcome.number)]
        results = [msgspec.json.decode(line) for line in lines]
        # Strings throughout, so that every batch has the same schema whether or not a row failed.
        columns = {
            "generated_text": [result.get("text", "") for result in results],
            "error": [result["error"]["message"] if "error" in result else "" for result in results],
            "result": [line.decode().rstrip() for line in lines],
        }
        return {**batch, **{name: np.array(values, dtype=object) for name, values in columns.items()}}


def _row(number: int, cells: dict[str, Any]) -> Row:
    """Neither the default id nor the line may depend on the row's place, which Ray's batching decides."""
    values = {key: _plain(cell) for key, cell in cells.items()}
    row = make_row(0, (0, values))
    row.number = number
    return row


def _plain(value: Any) -> Any:
    """Undoes what Arrow and NumPy do to columns with gaps, which they fill with null fields and NaN."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return None if isinstance(value, float) and np.isnan(value) else value
