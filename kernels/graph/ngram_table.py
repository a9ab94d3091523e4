"""The n-gram table. It stays on disk, and a batch's rows are gathered from it just before the step."""

import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path

from strata.kernels import native
from strata.kernels.abi import NgramSource
from strata.kernels.graph.batch import Batch
from strata.kernels.quant.formats import Format
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes

_PAGE_CACHE_BYTES = 256 << 20


class NgramTable:
    def __init__(
        self, source: NgramSource, kind: Format, path: Path, descriptor: int, check: Callable[[], None]
    ) -> None:
        """`descriptor` is the open model file, which the caller keeps open. `path` names it in errors.

        `check` raises if the file has been changed.
        """
        self.source, self.format, self._path, self._check = source, kind, path, check
        source.descriptor, source.columns = descriptor, kind.table_columns
        rows = max(
            offset + count for offset, count in zip(source.head_offsets, source.head_sizes, strict=True)
        )
        self._table_bytes: int = rows * source.row_bytes
        self._room: int | None = None  # what reads may still add to the page cache; None without a limit

    @property
    def page_cache_bytes(self) -> int:
        """The most that it keeps there between steps, after `limit_page_cache`."""
        return min(self._table_bytes, _PAGE_CACHE_BYTES)

    def limit_page_cache(self) -> None:
        """For when RAM is short. The kernel would otherwise keep every page that a row was read from."""
        if self._table_bytes > _PAGE_CACHE_BYTES:
            self._room = _PAGE_CACHE_BYTES

    @property
    def width(self) -> int:
        """Of a token's rows, side by side."""
        return int(self.source.width)

    def tiles_bytes(self, rows: int) -> int:
        return self.format.tiled_bytes(rows, self.width)

    def gatherer(self, batch: Batch, tiles: Bytes) -> Callable[[], None]:
        """It makes a matrix with a row for each of the batch's. The addresses take long, so they are kept."""
        addresses = native.address(batch.memory), native.address(batch.earlier), native.address(tiles)
        read = functools.partial(native.host().gather_ngrams, ctypes.byref(self.source), *addresses)
        return functools.partial(self._gather, batch, read)

    def _gather(self, batch: Batch, read: Callable[[], int]) -> None:
        if problem := read():
            reason = "it was truncated while in use" if problem < 0 else os.strerror(problem)
            raise StrataError(f"cannot read the n-gram table in {self._path}: {reason}")
        self._check()
        if self._room is not None:
            source = self.source
            self._room -= batch.rows * source.heads * (mmap.PAGESIZE + source.row_bytes)  # on average
            if self._room < 0:
                self._room = _PAGE_CACHE_BYTES
                arguments = (source.descriptor, source.start, self._table_bytes, os.POSIX_FADV_DONTNEED)
                threading.Thread(target=os.posix_fadvise, args=arguments, name="drop n-grams").start()
