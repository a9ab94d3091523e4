"""Opens a GGUF model, whole or split, and checks it before any weight is read."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import FORMATS, Format
from strata.model.gguf.header import Header, read_header
from strata.model.gguf.mtp import check_sidecar, layer_count, name_in_model, promises_absent_layer
from strata.model.gguf.names import shard_names, table_file
from strata.model.gguf.weight_file import ReadableFile, WeightFile, bad_file
from strata.shm.errors import InputError

NGRAM_TABLE = "per_layer_token_embd.weight"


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


class GgufFile:
    """With `mtp`, that sidecar's MTP layer appears as the model's last block, in place of any of its own.

    With `files`, those are all the files that exist, and none is opened by its name.
    """

    def __init__(
        self,
        path: str | Path,
        mtp: str | Path | None = None,
        files: Mapping[Path, ReadableFile] | None = None,
    ) -> None:
        self._given = None if files is None else {name.absolute(): file for name, file in files.items()}
        self.paths = self._find_shards(Path(path).absolute())
        self.files = {shard: self._open(shard) for shard in self.paths}  # with the sidecar's
        headers = [read_header(file) for file in self.files.values()]
        self.metadata: Mapping[str, Any] = headers[0].metadata
        self.tensors: dict[str, Tensor] = {}
        for index, (shard, header) in enumerate(zip(self.paths, headers, strict=True)):
            _check_place_in_set(shard, header, index, len(headers))
            self._add_tensors(shard, header)

        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            problem = f"lists {expected} tensors, but its set holds {len(self.tensors)}"
            raise bad_file(self.paths[0], f"{problem}: the shards are of different models")
        architecture = self.metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise bad_file(self.paths[0], "is not a model: it has no general.architecture")
        self.architecture: str = architecture
        if f"{architecture}.ple.layers" in self.metadata and NGRAM_TABLE not in self.tensors:
            self._add_table()
        if promises_absent_layer(self.metadata, self.tensors):
            self._override(nextn_predict_layers=0)
        if mtp is not None:
            self._add_mtp(GgufFile(mtp, files=files))

    def read(self, tensor: Tensor, start: int = 0, size: int | None = None) -> NDArray[np.uint8]:
        """A fresh copy of the tensor's bytes, or of `size` of them from `start`. Safe from any thread."""
        if size is None:
            size = tensor.nbytes - start
        if not 0 <= start <= start + size <= tensor.nbytes:
            raise ValueError(f"{size} bytes from {start} lie outside the {tensor.nbytes} of {tensor.name}")
        return self.files[tensor.path].read(tensor.offset + start, size)

    def descriptors(self) -> dict[str, int]:
        """The open files by path. A child process that inherits them passes `inherit(...)` as `files`."""
        return {str(path): file.descriptor for path, file in self.files.items()}

    def check_mtp(self, metadata: Mapping[str, Any], source: object) -> None:
        """Refuses the metadata of an MTP layer that is not for this model."""
        check_sidecar(self.metadata, metadata, (self.paths[0], source))

    def _open(self, path: Path) -> ReadableFile:
        if self._given is None:
            return WeightFile(path)
        if path not in self._given:
            raise InputError(f"{path} does not exist", code="model_not_found")
        return self._given[path]

    def _find_shards(self, path: Path) -> list[Path]:
        paths = [path.parent / name for name in shard_names(path.name)]
        exists = Path.exists if self._given is None else self._given.__contains__
        missing = [shard.name for shard in paths if not exists(shard)]
        if 0 < len(missing) < len(paths):
            problem = f"lacks {len(missing)} of the model's {len(paths)} shards: {', '.join(missing)}"
            raise InputError(f"{path.parent} {problem}", code="model_not_found")
        return [path] if missing else paths

    def _add_table(self) -> None:
        nearby = self.paths[0].parent.glob("*.gguf") if self._given is None else self._given
        if name := table_file(str(self.paths[0]), map(str, nearby)):
            self.paths.append(path := Path(name))
            self.files[path] = self._open(path)
            self._add_tensors(path, read_header(self.files[path]))

    def _add_mtp(self, sidecar: "GgufFile") -> None:
        self.check_mtp(sidecar.metadata, sidecar.paths[0])
        layers = layer_count(self.metadata) or 0
        self.tensors = {name: t for name, t in self.tensors.items() if (block_of(name) or 0) < layers}
        for tensor in sidecar.tensors.values():
            if name := name_in_model(tensor.name, layers):
                self.tensors[name] = replace(tensor, name=name)
        if not any(f"blk.{layers}.nextn.{part}_proj.weight" in self.tensors for part in ("eh", "e")):
            raise bad_file(sidecar.paths[0], f"lacks the tensor blk.{layers}.nextn.eh_proj.weight")
        self.files |= sidecar.files
        self._override(block_count=layers + 1, nextn_predict_layers=1)

    def _override(self, **settings: int) -> None:
        changes = {f"{self.architecture}.{key}": value for key, value in settings.items()}
        self.metadata = ChainMap(changes, self.metadata)  # type: ignore[arg-type]  # it is never written to

    def _add_tensors(self, path: Path, header: Header) -> None:
        end = 0
        for entry in header.entries:
            if entry.name in self.tensors:
                raise bad_file(path, f"repeats the tensor {entry.name}")
            offset, nbytes = header.data_offset + entry.offset, entry.type.nbytes(entry.shape)
            self.tensors[entry.name] = Tensor(entry.name, entry.shape, entry.type.name, path, offset, nbytes)
            end = max(end, offset + nbytes)
        self.files[path].require(end, "its last tensor")


def block_of(name: str) -> int | None:
    """The number of the block that a tensor belongs to."""
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else None


def _check_place_in_set(path: Path, header: Header, index: int, count: int) -> None:
    own_index, own_count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if not isinstance(own_index, int) or (own_index, own_count) != (index, count):
        number = own_index + 1 if isinstance(own_index, int) else own_index
        raise bad_file(
            path,
            f"is shard {number} of {own_count}, but is named as {index + 1} of {count}; "
            "shards are named like model-00001-of-00004.gguf",
        )
