"""The rows of one step and what is picked for them, as types.h lays them out."""

import struct
from collections.abc import Callable

import numpy as np

from strata.kernels.abi import MAX_ALTERNATIVES, MAX_LOGITS_ROWS
from strata.shm.segment import Bytes

LOGITS_ROW = np.dtype(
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
SAMPLED_TOKEN = np.dtype([*_TOKEN, ("alternatives", _TOKEN, MAX_ALTERNATIVES)])

_HEADER_BYTES = 16
_SEGMENTS_START = _HEADER_BYTES + MAX_LOGITS_ROWS * LOGITS_ROW.itemsize
_ROWS_START = _SEGMENTS_START + MAX_LOGITS_ROWS * 16
_ROW_BYTES = 16

# A step pushes NumPy's code out of the CPU's caches, so what runs between two decode steps does without it.
_HEADER, _SEGMENT, _ROW = struct.Struct("<4I"), struct.Struct("<4i"), struct.Struct("<3i")
_OUTPUT = struct.Struct(
    "<" + "".join({"u8": "Q", "i4": "i", "f4": "f"}[kind[1:]] for _, kind, *_ in LOGITS_ROW.descr)
)
_PICKED_TOKEN, _PICK_BYTES = struct.Struct("<i"), SAMPLED_TOKEN.itemsize


def batch_bytes(rows: int) -> int:
    return _ROWS_START + rows * _ROW_BYTES


class Batch:
    def __init__(self, max_rows: int, vocabulary: int, allocate: Callable[[int], Bytes]) -> None:
        self.memory = allocate(batch_bytes(max_rows))
        self.outputs = self.memory[_HEADER_BYTES:_SEGMENTS_START].view(LOGITS_ROW)
        # [run][first row, rows, kept, journal line]
        self.segments = self.memory[_SEGMENTS_START:_ROWS_START].view(np.int32).reshape(MAX_LOGITS_ROWS, -1)
        rows = self.memory[_ROWS_START:].view(np.int32).reshape(max_rows, -1)
        self.tokens, self.positions, self.slots, self.sources = rows.T
        self.earlier = np.full(
            (max_rows, 2), -1, np.int32
        )  # the token before each row's, then the one before that
        samples = allocate(MAX_LOGITS_ROWS * _PICK_BYTES)
        self.samples = samples.view(SAMPLED_TOKEN)
        self._bytes, self._pick_bytes = self.memory.data, samples.data
        lines = min(max_rows, MAX_LOGITS_ROWS)
        self.bias = allocate(4 * lines * vocabulary).view(np.float32).reshape(lines, vocabulary)
        self.seen = allocate(lines * vocabulary).reshape(lines, vocabulary)

    @property
    def rows(self) -> int:
        return int(_HEADER.unpack_from(self._bytes)[0])

    def set_row(self, row: int, token: int, position: int, slot: int) -> None:
        _ROW.pack_into(self._bytes, _ROWS_START + row * _ROW_BYTES, token, position, slot)

    def set_segment(self, run: int, first_row: int, rows: int, kept: int, line: int) -> None:
        _SEGMENT.pack_into(self._bytes, _SEGMENTS_START + run * _SEGMENT.size, first_row, rows, kept, line)

    def set_logits_row(self, output: int, *fields: float) -> None:
        """The fields are those of LOGITS_ROW."""
        _OUTPUT.pack_into(self._bytes, _HEADER_BYTES + output * _OUTPUT.size, *fields)

    def seal(self, rows: int, outputs: int, step: int, runs: int = 0) -> None:
        _HEADER.pack_into(self._bytes, 0, rows, outputs, step, runs)

    def sampled_token(self, output: int) -> int:
        token: int = _PICKED_TOKEN.unpack_from(self._pick_bytes, output * _PICK_BYTES)[0]
        return token
