"""The rows of one step and the tokens sampled for them, as types.h lays them out."""

import ctypes
import struct
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from strata.kernels import abi
from strata.kernels.abi import MAX_LOGITS_ROWS
from strata.shm.segment import Bytes


def _packer(kind: Any, count: int | None = None) -> struct.Struct:
    """Packs the first `count` fields of a struct, by default all. They must be scalars."""
    return struct.Struct("@" + "".join(member._type_ for _, member in kind._fields_[:count]))


LOGITS_ROW, SAMPLED_TOKEN = abi.dtype(abi.LogitsRow), abi.dtype(abi.SampledToken)

_LOGITS_ROWS_START: int = abi.Batch.output.offset
_SEGMENTS_START: int = abi.Batch.segment.offset
_ROWS_START: int = abi.Batch.row.offset
_ROW_BYTES, _SAMPLE_BYTES = ctypes.sizeof(abi.Row), SAMPLED_TOKEN.itemsize

# A step pushes NumPy's code out of the CPU's caches, so what runs between two decode steps does without it.
_HEADER, _SEGMENT, _ROW = _packer(abi.Batch, 4), _packer(abi.Segment), _packer(abi.Row)
_OUTPUT, _SAMPLED_TOKEN = _packer(abi.LogitsRow), _packer(abi.SampledToken, 1)


def batch_bytes(rows: int) -> int:
    return _ROWS_START + rows * _ROW_BYTES


def token_set_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 32) * 4


class Batch:
    def __init__(
        self, max_rows: int, vocabulary: int, allocate: Callable[[int], Bytes], logits_rows: int = 64
    ) -> None:
        self.memory = allocate(batch_bytes(max_rows))
        self.outputs = self.memory[_LOGITS_ROWS_START:_SEGMENTS_START].view(LOGITS_ROW)
        # [segment][the fields of Segment]
        self.segments = self.memory[_SEGMENTS_START:_ROWS_START].view(np.int32).reshape(MAX_LOGITS_ROWS, -1)
        rows = self.memory[_ROWS_START:].view(abi.dtype(abi.Row))
        self.tokens, self.positions = rows["token"], rows["position"]
        self.slots, self.sources = rows["slot"], rows["source"]
        # For n-grams: the token before each row's, then the one before that.
        self.earlier = np.full((max_rows, 2), -1, np.int32)
        self._earlier_words = self.earlier.reshape(-1).data
        samples = allocate(MAX_LOGITS_ROWS * _SAMPLE_BYTES)
        self.samples = samples.view(SAMPLED_TOKEN)
        self._bytes, self._sample_bytes = self.memory.data, samples.data
        self._token_words = self.memory[_ROWS_START:].data.cast("i")[:: _ROW_BYTES // 4]
        lines = min(max_rows, logits_rows)
        self.bias = allocate(4 * lines * vocabulary).view(np.float32).reshape(lines, vocabulary)
        self._set_bytes = token_set_bytes(vocabulary)
        self.token_sets = allocate(lines * abi.TOKEN_SETS * self._set_bytes)
        self._token_sets = self.token_sets.data

    @property
    def rows(self) -> int:
        return int(_HEADER.unpack_from(self._bytes)[0])

    def set_row(self, row: int, token: int, position: int, slot: int, source: int = 0) -> None:
        _ROW.pack_into(self._bytes, _ROWS_START + row * _ROW_BYTES, token, position, slot, source)

    def set_tokens(self, row: int, tokens: list[int]) -> None:
        self._token_words[row : row + len(tokens)] = array("i", tokens)

    def set_segment(self, segment: int, first_row: int, rows: int, kept: int, line: int) -> None:
        _SEGMENT.pack_into(
            self._bytes, _SEGMENTS_START + segment * _SEGMENT.size, first_row, rows, kept, line
        )

    def set_logits_row(self, output: int, *fields: float) -> None:
        """The fields are those of LOGITS_ROW."""
        _OUTPUT.pack_into(self._bytes, _LOGITS_ROWS_START + output * _OUTPUT.size, *fields)

    def token_set(self, output: int, kind: int) -> memoryview:
        """A logits row's TokenSet, to fill in. Token t is bit t % 8 of byte t // 8."""
        start = (output * abi.TOKEN_SETS + kind) * self._set_bytes
        return self._token_sets[start : start + self._set_bytes]

    def seal(self, rows: int, outputs: int, step: int, segments: int = 0) -> None:
        _HEADER.pack_into(self._bytes, 0, rows, outputs, step, segments)

    def dump(self, rows: int) -> bytes:
        """All that a pass over so many rows reads, but for the logit biases."""
        return self.memory[: batch_bytes(rows)].tobytes() + self.earlier[:rows].tobytes()

    def load(self, rows: int, dumped: bytes) -> None:
        size = batch_bytes(rows)
        self.memory[:size] = np.frombuffer(dumped, np.uint8, size)
        self.earlier[:rows] = np.frombuffer(dumped, np.int32, offset=size).reshape(rows, -1)

    def set_earlier(self, row: int, before: list[int], tokens: list[int]) -> None:
        """For n-gram embeddings. The `tokens` start at this row, and follow the up to two `before`."""
        text, end = array("i", [-1, -1, *before][-2:] + tokens), row + len(tokens)
        self._earlier_words[2 * row : 2 * end : 2] = text[1:-1]
        self._earlier_words[2 * row + 1 : 2 * end : 2] = text[:-2]

    def sampled_token(self, output: int) -> int:
        token: int = _SAMPLED_TOKEN.unpack_from(self._sample_bytes, output * _SAMPLE_BYTES)[0]
        return token
