"""Opens a GGUF model, whole or split, and checks it before any weight is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.formats import FORMATS, Format
from strata.model.gguf_header import Header, read_header
from strata.model.weight_file import WeightFile, bad_file
from strata.shm.errors import InputError

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in torch's order, such as (experts, out, in)
    type_name: str
    path: Path
    offset: int  # from the start of that file
    nbytes: int

    @property
    def format(self) -> Format:
        if self.type_name not in FORMATS:
            raise InputError(
                f"{self.name} has the type {self.type_name}; the supported types are {', '.join(FORMATS)}",
                code="unsupported_type",
            )
        return FORMATS[self.type_name]


def shard_names(name: str) -> list[str]:
    """The names of all files in the set that `name` belongs to. A whole file is a set of one."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


class GgufFile:
    def __init__(self, path: str | Path) -> None:
        self.paths = _find_shards(Path(path).absolute())
        self._files = {shard: WeightFile(shard) for shard in self.paths}
        headers = [read_header(file) for file in self._files.values()]
        self.metadata: Mapping[str, Any] = headers[0].metadata
        self.tensors: dict[str, Tensor] = {}
        for index, (file, header) in enumerate(zip(self._files.values(), headers, strict=True)):
            _check_place_in_set(file.path, header, index, len(headers))
            self._add_tensors(file, header)

        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            problem = f"lists {expected} tensors, but its set holds {len(self.tensors)}"
            raise bad_file(self.paths[0], f"{problem}: the shards are of different models")
        architecture = self.metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise bad_file(self.paths[0], "is not a model: it has no general.architecture")
        self.architecture: str = architecture

    def read(self, tensor: Tensor, start: int = 0, size: int | None = None) -> NDArray[np.uint8]:
        """A fresh copy of the tensor's bytes, or of `size` of them from `start`. Safe from any thread."""
        if size is None:
            size = tensor.nbytes - start
        if not 0 <= start <= start + size <= tensor.nbytes:
            raise ValueError(f"{size} bytes from {start} lie outside the {tensor.nbytes} of {tensor.name}")
        return self._files[tensor.path].read(tensor.offset + start, size)

    def _add_tensors(self, file: WeightFile, header: Header) -> None:
        end = 0
        for entry in header.entries:
            if entry.name in self.tensors:
                raise bad_file(file.path, f"repeats the tensor {entry.name}")
            offset, nbytes = header.data_offset + entry.offset, entry.type.nbytes(entry.shape)
            self.tensors[entry.name] = Tensor(
                entry.name, entry.shape, entry.type.name, file.path, offset, nbytes
            )
            end = max(end, offset + nbytes)
        file.require(end, "its last tensor")


def _find_shards(path: Path) -> list[Path]:
    paths = [path.parent / name for name in shard_names(path.name)]
    missing = [shard.name for shard in paths if not shard.exists()]
    if 0 < len(missing) < len(paths):
        raise InputError(
            f"{path.parent} lacks {len(missing)} of the model's {len(paths)} shards: {', '.join(missing)}",
            code="model_not_found",
        )
    return [path] if missing else paths


def _check_place_in_set(path: Path, header: Header, index: int, count: int) -> None:
    own_index, own_count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if not isinstance(own_index, int) or (own_index, own_count) != (index, count):
        number = own_index + 1 if isinstance(own_index, int) else own_index
        raise bad_file(
            path,
            f"is shard {number} of {own_count}, but is named as {index + 1} of {count}; "
            "shards are named like model-00001-of-00004.gguf",
        )
