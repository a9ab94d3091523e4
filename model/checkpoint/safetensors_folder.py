"""Reads a Hugging Face checkpoint folder without PyTorch. The safetensors package needs it for BF16."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.model.gguf.weight_file import ReadableFile, WeightFile, bad_file
from strata.shm.errors import InputError

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
FP8 = "F8_E4M3"
_POWER_OF_TWO = "F8_E8M0"  # a byte that is only an exponent
_INTEGERS = {
    "U8": "<u1",
    "I8": "<i1",
    "I32": "<i4",
    "I64": "<u8",
}  # the n-gram hash's constants need all 64 bits
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, FP8: 1, _POWER_OF_TWO: 1, "U8": 1, "I8": 1, "I32": 4, "I64": 8}
_COPY_BYTES = 32 << 20
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    file: ReadableFile
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    scales: "StoredTensor | None" = None  # of an FP8 matrix: one for each block of rows and columns
    block: tuple[int, int] = (1, 1)

    def row_bytes(self, first: int, count: int) -> NDArray[np.uint8]:
        """Rows run along the last axis, and are numbered through all the others."""
        size = self.shape[-1] * _ITEM_BYTES[self.dtype]
        return self.file.read(self.offset + first * size, count * size).reshape(count, size)

    def rows(self, first: int, count: int) -> NDArray[np.float32]:
        if self.dtype in _INTEGERS:
            raise _unsupported_type(self.file.path, "weights", self.dtype)
        data = self.row_bytes(first, count)
        if self.dtype == FP8:
            assert self.scales
            scales = self.scales.whole()[np.arange(first, first + count) // self.block[0]]
            return _fp8_values()[data] * scales.repeat(self.block[1], axis=1)[:, : self.shape[-1]]
        if self.dtype == _POWER_OF_TWO:
            return np.ldexp(np.float32(1), data.astype(np.int32) - 127)
        if self.dtype == "BF16":
            return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return data.view(np.float16).astype(np.float32) if self.dtype == "F16" else data.view(np.float32)

    def whole(self) -> NDArray[np.float32]:
        return self.rows(0, math.prod(self.shape[:-1]))

    def integers(self) -> list[int]:
        if self.dtype not in _INTEGERS:
            raise bad_file(self.file.path, f"holds a table of integers as {self.dtype}, which has rounded it")
        return [int(value) for value in self.file.read(self.offset, self.nbytes).view(_INTEGERS[self.dtype])]


@functools.cache
def _fp8_values() -> NDArray[np.float32]:
    """By byte: a sign, four bits of exponent and three of fraction."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def read_json(path: Path) -> dict[str, Any]:
    file = WeightFile(path)
    try:
        content = json.loads(file.read(0, file.size).tobytes())
    except ValueError as error:
        raise bad_file(path, f"is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise bad_file(path, "does not hold a JSON object")
    return content


def text_fields(path: Path) -> dict[str, Any]:
    """The language model's fields in a config.json. A checkpoint with a vision tower nests them."""
    outer = read_json(path)
    inner = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
    fields = {key: value for part in (outer, inner) for key, value in part.items() if value is not None}
    if isinstance(fields.get("model_type"), str):
        fields["model_type"] = fields["model_type"].removesuffix("_text")
    return fields


def weight_file_names(folder: Path, wanted: Callable[[str], bool] | None = None) -> list[str]:
    """The files that hold the wanted tensors, or any."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    try:
        files = msgspec.convert(read_json(folder / INDEX_FILE).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise bad_file(folder / INDEX_FILE, f"has no valid weight_map: {error}") from None
    return sorted({file for tensor, file in files.items() if wanted is None or wanted(tensor)})


def stored_tensors(folder: Path, wanted: Callable[[str], bool] | None = None) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file_name in weight_file_names(folder, wanted):
        tensors |= tensors_in(WeightFile(folder / file_name))
    return {name: tensor for name, tensor in tensors.items() if wanted is None or wanted(name)}


def copy_tensors(
    tensors: dict[str, StoredTensor], target: Path, progress: Callable[[int, int], None]
) -> None:
    """Writes a safetensors file of these alone. It goes on from what an earlier call for them left."""
    entries, total = {}, 0
    for name, tensor in tensors.items():
        entries[name] = _Entry(tensor.dtype, tensor.shape, (total, total + tensor.nbytes))
        total += tensor.nbytes
    header = msgspec.json.encode(entries)
    header = len(header).to_bytes(8, "little") + header
    with target.open("ab") as file:
        file.write(header[file.tell() :])
        for name, tensor in tensors.items():
            first, end = entries[name].data_offsets
            while (done := file.tell() - len(header)) < end:
                file.write(tensor.file.read(tensor.offset + done - first, min(_COPY_BYTES, end - done)).data)
                progress(file.tell() - len(header), total)


def tensors_in(file: ReadableFile) -> dict[str, StoredTensor]:
    file.require(8, "its header")
    header_bytes = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if header_bytes > _MOST_HEADER_BYTES:
        raise bad_file(file.path, f"is not a safetensors file: its header claims {header_bytes:,} bytes")
    file.require(8 + header_bytes, "its header")
    try:
        header = msgspec.json.decode(file.read(8, header_bytes).tobytes(), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except msgspec.DecodeError as error:
        raise bad_file(file.path, f"is not a safetensors file: {error}") from None

    data_offset = 8 + header_bytes
    for name, entry in entries.items():
        item_bytes = _ITEM_BYTES.get(entry.dtype)
        if item_bytes is None:
            raise _unsupported_type(file.path, name, entry.dtype)
        start, end = entry.data_offsets
        if start < 0 or end - start != math.prod(entry.shape) * item_bytes:
            raise bad_file(file.path, f"is damaged: {name} has {end - start:,} bytes for {entry.shape}")
    last_byte = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    file.require(data_offset + last_byte, "its last tensor")
    return {
        name: StoredTensor(file, entry.dtype, entry.shape, data_offset + start, end - start)
        for name, entry in entries.items()
        for start, end in [entry.data_offsets]
    }


def _unsupported_type(path: Path, what: str, dtype: str) -> InputError:
    return InputError(
        f"{path} holds {what} as {dtype}; only checkpoints in F32, F16, BF16, FP8 or MXFP4 can be converted",
        code="unsupported_model",
    )
