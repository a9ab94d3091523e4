"""Brings a model into the page cache while the workers start, when the disk would otherwise idle."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from strata.model.gguf.reader import NGRAM_TABLE, GgufFile, Tensor
from strata.pipeline.launch.machine import Machine

_THREADS = 8
_PIECE_BYTES = 4 << 20

_Piece = tuple[Tensor, int, int]  # with its first byte in the tensor, and its size


class ReadAhead:
    """It reads the trunk, and then experts until the workers can do so themselves."""

    def __init__(self, machine: Machine) -> None:
        self._available_bytes = machine.available_bytes
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()  # a generator serves one thread at a time
        self._wants_experts, self._is_closed = True, False

    def start(self, file: GgufFile) -> None:
        pieces = self._pieces(file)
        for _ in range(_THREADS):
            self._threads.append(threading.Thread(target=self._read, args=(file, pieces), name="read ahead"))
            self._threads[-1].start()

    def stop_experts(self) -> None:
        self._wants_experts = False

    def close(self) -> None:
        self._is_closed = True
        for thread in self._threads:
            thread.join()

    def _pieces(self, file: GgufFile) -> Iterator[_Piece]:
        tensors = [each for each in file.tensors.values() if each.name != NGRAM_TABLE]
        trunk, experts = (
            [each for each in tensors if ("_exps." in each.name) == kind] for kind in (False, True)
        )
        trunk_bytes = sum(each.nbytes for each in trunk)
        if 2 * trunk_bytes > self._available_bytes:  # the workers may make their own copy
            return
        for tensor in trunk:
            for start in range(0, tensor.nbytes, _PIECE_BYTES):
                yield tensor, start, min(_PIECE_BYTES, tensor.nbytes - start)
        # The workers' copies of the experts must not push these pages out again.
        room = self._available_bytes - 2 * trunk_bytes - sum(each.nbytes for each in experts)
        for tensor, start, size in _in_stripes(experts):
            if (room := room - size) < 0 or not self._wants_experts:
                return
            yield tensor, start, size

    def _read(self, file: GgufFile, pieces: Iterator[_Piece]) -> None:
        # Sending to /dev/null fills the page cache and copies nothing. The real reader reports errors.
        with contextlib.suppress(OSError), Path(os.devnull).open("wb", buffering=0) as sink:
            while not self._is_closed:
                with self._lock:
                    piece = next(pieces, None)
                if piece is None:
                    return
                tensor, start, size = piece
                os.sendfile(sink.fileno(), file.files[tensor.path].descriptor, tensor.offset + start, size)


def _in_stripes(tensors: list[Tensor]) -> Iterator[_Piece]:
    """The first experts of every layer, then the next: the order in which caches fill without a history."""
    stripes = -(-max((each.nbytes for each in tensors), default=0) // _PIECE_BYTES)
    for stripe in range(stripes):
        for tensor in tensors:
            start, end = (tensor.nbytes * each // stripes for each in (stripe, stripe + 1))
            yield tensor, start, end - start
