"""The n-gram table. It stays on disk, and a batch's rows are gathered from it just before the step."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from strata.kernels import native
from strata.kernels.abi import NgramSource
from strata.kernels.graph.batch import Batch
from strata.kernels.quant.formats import Format
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes


class NgramTable:
    def __init__(
        self, source: NgramSource, kind: Format, path: Path, descriptor: int, check: Callable[[], None]
    ) -> None:
        """`descriptor` is the open model file, which the caller keeps open. `path` names it in errors.

        `check` raises if the file has been changed.
        """
        self.source, self.format, self._path, self._check = source, kind, path, check
        source.descriptor, source.columns = descriptor, kind.table_columns

    @property
    def width(self) -> int:
        """Of a token's rows, side by side."""
        return int(self.source.width)

    def tiles_bytes(self, rows: int) -> int:
        return self.format.tiled_bytes(rows, self.width)

    def gather(self, batch: Batch, tiles: Bytes) -> None:
        """Makes a matrix with a row for each of the batch's."""
        addresses = native.address(batch.memory), native.address(batch.earlier), native.address(tiles)
        if problem := native.host().gather_ngrams(ctypes.byref(self.source), *addresses):
            reason = "it was truncated while in use" if problem < 0 else os.strerror(problem)
            raise StrataError(f"cannot read the n-gram table in {self._path}: {reason}")
        self._check()
