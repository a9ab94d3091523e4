"""Reads experts from the model's files; see expert_files.h."""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.shm import segment
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes

READ_MODES = {
    abi.BUFFERED_READS: "buffered",  # through the page cache, which makes the next start faster
    abi.DIRECT_READS: "direct",  # O_DIRECT
    abi.DROPPED_READS: "buffered and dropped",  # where the file system has no O_DIRECT
}
_THREADS = 16


@dataclass(frozen=True)
class OpenFile:
    name: str
    descriptor: int
    status: os.stat_result  # from when its header was read


class ExpertFiles:
    def __init__(
        self,
        layout: ExpertLayout,
        files: Sequence[OpenFile],
        parts: Sequence[Sequence[abi.BlobPart]],
        avoids_page_cache: bool,
    ) -> None:
        """`parts` has each layer's. With `avoids_page_cache`, the kernel keeps no copy of what is read."""
        self._layout = layout
        self._names: list[ctypes.Array[ctypes.c_char]] = []
        self._files = (abi.ModelFile * len(files))(*(self._open(file, avoids_page_cache) for file in files))
        self.mode: int = abi.DIRECT_READS if avoids_page_cache else abi.BUFFERED_READS
        if any(file.drops_pages for file in self._files):
            self.mode = abi.DROPPED_READS
        self._parts = (abi.BlobPart * sum(map(len, parts)))(*itertools.chain(*parts))
        self._first_parts = np.cumsum([0, *map(len, parts)], dtype=np.int32)
        largest = max(part.strips * part.strip_bytes for part in self._parts)
        self.native = abi.ExpertFiles(
            files=ctypes.addressof(self._files),
            parts=ctypes.addressof(self._parts),
            first_part=native.address(self._first_parts),
            buffer_bytes=(largest // abi.DISK_BLOCK + 2) * abi.DISK_BLOCK,
            experts=layout.experts,
        )

    def read_all(self, offsets: NDArray[np.int64], deliver: Callable[[int, Bytes], None]) -> None:
        """Calls deliver(offset, blob), from several threads, for each key whose offset is not -1."""
        own = threading.local()

        def read(key: int) -> None:
            if not hasattr(own, "blob"):
                own.buffer = segment.private(self.native.buffer_bytes)
                own.blob = np.zeros(self._layout.largest_blob, np.uint8)
            error = ctypes.create_string_buffer(abi.READ_ERROR_BYTES)
            addresses = map(native.address, (own.buffer, own.blob))
            if not native.host().read_expert(ctypes.byref(self.native), key, *addresses, error):
                raise StrataError(error.value.decode(errors="replace"))
            deliver(
                int(offsets[key]), own.blob[: self._layout.shapes[key // self._layout.experts].blob_bytes]
            )

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, np.flatnonzero(offsets >= 0).tolist()))

    def drop_cached_pages(self) -> None:
        """Has the kernel forget what it has cached of the files, such as the trunk once that is loaded."""
        for file in self._files:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _open(self, file: OpenFile, avoids_page_cache: bool) -> abi.ModelFile:
        link = f"/proc/self/fd/{file.descriptor}"  # the same file, even if it was replaced or deleted
        direct = _open_direct(link) if avoids_page_cache else None
        descriptor = os.open(link, os.O_RDONLY) if direct is None else direct
        weakref.finalize(self, os.close, descriptor)
        drops_pages = avoids_page_cache and direct is None
        if drops_pages:  # read-ahead would leave pages behind
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._names += (
            ctypes.create_string_buffer(os.fsencode(text)) for text in (file.name, Path(link).readlink())
        )
        return abi.ModelFile(
            name=ctypes.addressof(self._names[-2]),
            target=ctypes.addressof(self._names[-1]),
            size=file.status.st_size,
            modified_ns=file.status.st_mtime_ns,
            changed_ns=file.status.st_ctime_ns,
            links=file.status.st_nlink,
            mode=file.status.st_mode,
            descriptor=descriptor,
            drops_pages=drops_pages,
        )


def _open_direct(path: str) -> int | None:
    """None if the file system refuses direct reads. Some say so only at the first read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        return None
    try:
        os.preadv(descriptor, [segment.private(abi.DISK_BLOCK).data], 0)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
