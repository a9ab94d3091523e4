"""Parses the header of one GGUF file: its metadata and its table of tensors."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from strata.kernels.quant.formats import TYPES_BY_ID, Format
from strata.model.gguf.weight_file import ReadableFile, bad_file

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY, _UINT64 = 8, 9, 10
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# Far above any real file. They keep a damaged count from making us read gigabytes of weights as a header.
_MOST_KEYS, _MOST_TENSORS, _MOST_STRINGS, _MOST_HEADER_BYTES = 1 << 16, 1 << 20, 1 << 23, 1 << 28
_MOST_DIMENSIONS = 4
_length_at = struct.Struct("<Q").unpack_from


class Uint64s(list[int]):
    """An array that is stored as uint64. llama.cpp insists on that type for some keys."""


class Metadata(Mapping[str, Any]):
    """Arrays become lists on first use, since most processes never look at the vocabulary."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if callable(value):
            value = self._values[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class TableEntry:
    name: str
    shape: tuple[int, ...]
    type: Format
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    entries: list[TableEntry]
    data_offset: int


def read_header(file: ReadableFile) -> Header:
    parser = _Parser(file)
    parser.signature()
    tensor_count = parser.count("tensors", _MOST_TENSORS)
    key_count = parser.count("metadata keys", _MOST_KEYS)
    metadata = Metadata({parser.string(): parser.value() for _ in range(key_count)})
    entries = [parser.table_entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise bad_file(file.path, f"is damaged: its alignment, {alignment!r}, is not a power of two")
    return Header(metadata, entries, parser.position + -parser.position % alignment)


def _decode_strings(data: bytes, count: int) -> list[str]:
    strings, end = [], 0
    for _ in range(count):
        start = end + 8
        end = start + _length_at(data, end)[0]
        strings.append(data[start:end].decode(errors="replace"))
    return strings


class _Parser:
    def __init__(self, file: ReadableFile) -> None:
        self._file = file
        self._path = file.path
        self._buffer = bytearray()
        self.position = 0

    def signature(self) -> None:
        magic = self._take(min(4, self._file.size))
        if magic != b"GGUF":
            found = f"it starts with {magic!r}" if magic else "it is empty"
            raise bad_file(self._path, f"is not a GGUF file: {found}")
        version = self._number("I")
        if version >> 24 in _VERSIONS:
            raise bad_file(self._path, "is a big-endian GGUF file, and only little-endian ones are supported")
        if version not in _VERSIONS:
            raise bad_file(self._path, f"has GGUF version {version}; versions 2 and 3 are supported")

    def count(self, what: str, most: int, code: str = "Q") -> int:
        count = self._number(code)
        if count > most:
            raise bad_file(self._path, f"is damaged: it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self.string()
        return self._array() if kind == _ARRAY else self._number(self._scalar_code(kind))

    def table_entry(self) -> TableEntry:
        name = self.string()
        dimensions = self.count(f"dimensions for {name}", _MOST_DIMENSIONS, "I")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        type_id = self._number("I")
        kind = TYPES_BY_ID.get(type_id)
        if kind is None:
            raise bad_file(self._path, f"holds {name} in the unknown type {type_id}")
        if (shape[-1] if shape else 1) % kind.block_weights:
            problem = f"{name} has the shape {shape}, but {kind.name} has blocks of {kind.block_weights}"
            raise bad_file(self._path, f"is damaged: {problem}")
        return TableEntry(name, shape, kind, self._number("Q"))

    def _array(self) -> Callable[[], list[Any]]:
        kind = self._number("I")
        if kind == _STRING:
            count = self.count("strings in one array", _MOST_STRINGS)
            strings = self._take(self._strings_end(count) - self.position)
            return lambda: _decode_strings(strings, count)
        layout = f"<{self.count('numbers in one array', _MOST_HEADER_BYTES)}{self._scalar_code(kind)}"
        numbers = self._take(struct.calcsize(layout))
        return lambda: (Uint64s if kind == _UINT64 else list)(struct.unpack(layout, numbers))

    def _strings_end(self, count: int) -> int:
        buffer, end = self._buffer, self.position
        for _ in range(count):
            if end + 8 > len(buffer):
                self._load(end + 8)
            end += 8 + _length_at(buffer, end)[0]
        return end

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALAR_CODES:
            raise bad_file(self._path, f"has metadata of the unsupported kind {kind} at byte {self.position}")
        return _SCALAR_CODES[kind]

    def _number(self, code: str) -> int:
        number: int = struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]
        return number

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._buffer):
            self._load(self.position)
        return bytes(self._buffer[start : self.position])

    def _load(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise bad_file(self._path, f"is damaged: its header claims at least {end:,} bytes")
        self._file.require(end, "its header")
        loaded = len(self._buffer)
        self._buffer += self._file.read(loaded, min(end + (1 << 20), self._file.size) - loaded).data
