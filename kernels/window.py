"""The rows of one step and what is picked for them, as types.h lays them out."""

from collections.abc import Callable

import numpy as np

from strata.kernels.abi import MAX_ALTERNATIVES, MAX_OUTPUTS
from strata.shm.segment import Bytes

OUTPUT = np.dtype(
    [
        ("noise", "<u8"),
        ("row", "<i4"),
        ("target", "<i4"),
        ("temperature", "<f4"),
        ("top_k", "<i4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("repetition_penalty", "<f4"),
        ("adjusted", "<i4"),
        ("alternatives", "<i4"),
        ("unused", "<i4"),
    ]
)
_TOKEN = [("token", "<i4"), ("logprob", "<f4")]
PICK = np.dtype([*_TOKEN, ("alternatives", _TOKEN, MAX_ALTERNATIVES)])

_HEADER_BYTES = 16
_RUNS_START = _HEADER_BYTES + MAX_OUTPUTS * OUTPUT.itemsize
_ROWS_START = _RUNS_START + MAX_OUTPUTS * 16
_ROW_BYTES = 16


def window_bytes(rows: int) -> int:
    return _ROWS_START + rows * _ROW_BYTES


class Window:
    def __init__(self, max_rows: int, vocabulary: int, allocate: Callable[[int], Bytes]) -> None:
        self.memory = allocate(window_bytes(max_rows))
        self._header = self.memory[:_HEADER_BYTES].view(np.uint32)
        self.outputs = self.memory[_HEADER_BYTES:_RUNS_START].view(OUTPUT)
        # [run][first row, rows, kept, journal line]
        self.runs = self.memory[_RUNS_START:_ROWS_START].view(np.int32).reshape(MAX_OUTPUTS, -1)
        rows = self.memory[_ROWS_START:].view(np.int32).reshape(max_rows, -1)
        self.tokens, self.positions, self.slots, self.sources = rows.T
        self.earlier = np.full(
            (max_rows, 2), -1, np.int32
        )  # the token before each row's, then the one before that
        self.picks = allocate(MAX_OUTPUTS * PICK.itemsize).view(PICK)
        lines = min(max_rows, MAX_OUTPUTS)
        self.bias = allocate(4 * lines * vocabulary).view(np.float32).reshape(lines, vocabulary)
        self.seen = allocate(lines * vocabulary).reshape(lines, vocabulary)

    @property
    def rows(self) -> int:
        return int(self._header[0])

    def seal(self, rows: int, outputs: int, step: int, runs: int = 0) -> None:
        self._header[:] = rows, outputs, step, runs
