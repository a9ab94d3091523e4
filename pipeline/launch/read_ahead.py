"""Brings a model's trunk into the page cache while the workers start, when the disk would otherwise idle."""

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
        self._most_bytes = machine.available_bytes // 2  # the workers may make their own copy
        self._pool = ThreadPoolExecutor(_THREADS, "read ahead")

    def start(self, file: GgufFile) -> None:
        trunk = [each for name, each in file.tensors.items() if name != NGRAM_TABLE and "_exps." not in name]
        for tensor in trunk if sum(each.nbytes for each in trunk) <= self._most_bytes else ():
            descriptor, end = file.files[tensor.path].descriptor, tensor.offset + tensor.nbytes
            for start in range(tensor.offset, end, _PIECE_BYTES):
                self._pool.submit(_read, descriptor, start, min(_PIECE_BYTES, end - start))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _read(descriptor: int, start: int, size: int) -> None:
    # Sending to /dev/null fills the page cache and copies nothing. An error is for the real reader to report.
    with contextlib.suppress(OSError), Path(os.devnull).open("wb", buffering=0) as sink:
        os.sendfile(sink.fileno(), descriptor, start, size)
