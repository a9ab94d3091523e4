"""Brings a model into the page cache while the workers start, when the disk would otherwise idle."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from strata.model.gguf.reader import NGRAM_TABLE, GgufFile
from strata.pipeline.launch.machine import Machine

_THREADS = 4
_PIECE_BYTES = 16 << 20


class ReadAhead:
    def __init__(self, machine: Machine) -> None:
        # The workers make their own copy of what they read, which needs as much RAM again.
        self._most_bytes = machine.available_bytes // 2
        self._pool = ThreadPoolExecutor(_THREADS, "read ahead")

    def start(self, file: GgufFile) -> None:
        """The trunk comes first. The experts follow only if RAM has room for all of them."""
        tensors = [tensor for tensor in file.tensors.values() if tensor.name != NGRAM_TABLE]
        trunk, experts = ([each for each in tensors if ("_exps." in each.name) == kind] for kind in (0, 1))
        room = self._most_bytes
        for group in (trunk, experts):
            if (room := room - sum(tensor.nbytes for tensor in group)) < 0:
                return
            for tensor in group:
                descriptor, end = file.files[tensor.path].descriptor, tensor.offset + tensor.nbytes
                for start in range(tensor.offset, end, _PIECE_BYTES):
                    self._pool.submit(_read, descriptor, start, min(_PIECE_BYTES, end - start))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _read(descriptor: int, start: int, size: int) -> None:
    # Sending to /dev/null fills the page cache and copies nothing. An error is for the real reader to report.
    with contextlib.suppress(OSError), Path(os.devnull).open("wb", buffering=0) as sink:
        os.sendfile(sink.fileno(), descriptor, start, size)
