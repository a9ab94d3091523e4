"""Reads experts from the model's files; see expert_files.h."""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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


class OpenFile:
    """A file of the model, which must stay as it was when its header was read."""

    def __init__(self, name: str, descriptor: int, status: os.stat_result) -> None:
        """The caller keeps the descriptor open."""
        self.link = Path(f"/proc/self/fd/{descriptor}")  # the same file, even if it is replaced or deleted
        self._name, self._target = (
            ctypes.create_string_buffer(os.fsencode(text)) for text in (name, self.link.readlink())
        )
        self.native = abi.ModelFile(
            name=ctypes.addressof(self._name),
            target=ctypes.addressof(self._target),
            size=status.st_size,
            modified_ns=status.st_mtime_ns,
            changed_ns=status.st_ctime_ns,
            links=status.st_nlink,
            mode=status.st_mode,
            descriptor=descriptor,
        )

    def check_unchanged(self) -> None:
        """Call it after a read, and before the bytes are used."""
        _call_or_raise(native.host().check_file, ctypes.byref(self.native))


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
        self._originals = files  # they own the names
        self._files = (abi.ModelFile * len(files))(*(self._reopen(file, avoids_page_cache) for file in files))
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
            addresses = map(native.address, (own.buffer, own.blob))
            _call_or_raise(native.host().read_expert, ctypes.byref(self.native), key, *addresses)
            deliver(
                int(offsets[key]), own.blob[: self._layout.shapes[key // self._layout.experts].blob_bytes]
            )

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, np.flatnonzero(offsets >= 0).tolist()))

    def drop_cached_pages(self) -> None:
        """Has the kernel forget what it has cached of the files, such as the trunk once that is loaded."""
        for file in self._files:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _reopen(self, file: OpenFile, avoids_page_cache: bool) -> abi.ModelFile:
        """With a descriptor of its own, since O_DIRECT and read-ahead would affect all who share one."""
        own, direct = abi.ModelFile.from_buffer_copy(file.native), None
        if avoids_page_cache:
            direct = _open_direct(file.link)
            own.drops_pages = direct is None
        own.descriptor = os.open(file.link, os.O_RDONLY) if direct is None else direct
        weakref.finalize(self, os.close, own.descriptor)
        # The kernel's read-ahead would spend the drive's time on neighbours that no token is waiting for.
        os.posix_fadvise(own.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return own


def _call_or_raise(function: Callable[..., bool], *arguments: object) -> None:
    error = ctypes.create_string_buffer(abi.READ_ERROR_BYTES)
    if not function(*arguments, error):
        raise StrataError(error.value.decode(errors="replace"))


def _open_direct(path: Path) -> int | None:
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
