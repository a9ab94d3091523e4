"""Opens a GGUF model, whole or split, and checks it before any weight is read."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import FORMATS, Format
from strata.model.gguf.header import Header, read_header
from strata.model.gguf.names import shard_names, table_file
from strata.model.gguf.weight_file import WeightFile, bad_file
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
    """With `mtp`, that sidecar's MTP layer appears as the model's last block, in place of any of its own."""

    def __init__(self, path: str | Path, mtp: str | Path | None = None) -> None:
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
        if f"{architecture}.ple.layers" in self.metadata and NGRAM_TABLE not in self.tensors:
            self._add_table()
        if mtp is not None:
            self._add_mtp(GgufFile(mtp))

    def read(self, tensor: Tensor, start: int = 0, size: int | None = None) -> NDArray[np.uint8]:
        """A fresh copy of the tensor's bytes, or of `size` of them from `start`. Safe from any thread."""
        if size is None:
            size = tensor.nbytes - start
        if not 0 <= start <= start + size <= tensor.nbytes:
            raise ValueError(f"{size} bytes from {start} lie outside the {tensor.nbytes} of {tensor.name}")
        return self._files[tensor.path].read(tensor.offset + start, size)

    def check_mtp(self, metadata: Mapping[str, Any], source: object) -> None:
        """Refuses the metadata of an MTP layer that is not for this model."""
        ours, theirs = _mtp_traits(self.metadata), _mtp_traits(metadata)
        for trait, value in theirs.items():
            if value != ours[trait]:
                problem = f"its {trait} is {value}, and the model's is {ours[trait]}"
                raise InputError(
                    f"{source} is not the MTP layer of {self.paths[0]}: {problem}", "unsupported_model"
                )
        if not metadata.get(f"{self.architecture}.nextn_predict_layers"):
            raise InputError(f"{source} has no MTP layer", "unsupported_model")

    def _add_table(self) -> None:
        folder = self.paths[0].parent
        if name := table_file(self.paths[0].name, [path.name for path in folder.glob("*.gguf")]):
            file = self._files[folder / name] = WeightFile(folder / name)
            self.paths.append(file.path)
            self._add_tensors(file, read_header(file))

    def _add_mtp(self, sidecar: "GgufFile") -> None:
        self.check_mtp(sidecar.metadata, sidecar.paths[0])
        layers, key = _mtp_traits(self.metadata)["layer count"], f"{self.architecture}.{{}}".format
        if not isinstance(layers, int) or f"blk.{layers}.nextn.eh_proj.weight" not in sidecar.tensors:
            raise bad_file(sidecar.paths[0], f"lacks the tensor blk.{layers}.nextn.eh_proj.weight")
        own = range(layers, self.metadata[key("block_count")])
        replaced = tuple(f"blk.{layer}." for layer in own)
        self.tensors = {name: t for name, t in self.tensors.items() if not name.startswith(replaced)}
        # A sidecar may repeat the embedding and the head. The model's own serve.
        self.tensors |= {name: t for name, t in sidecar.tensors.items() if name.startswith(f"blk.{layers}.")}
        self._files |= sidecar._files
        changes = {key("block_count"): layers + 1, key("nextn_predict_layers"): 1}
        self.metadata = ChainMap(changes, self.metadata)  # type: ignore[arg-type]  # it is never written to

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


def _mtp_traits(metadata: Mapping[str, Any]) -> dict[str, object]:
    """What a model and its MTP layer must agree on."""
    architecture = metadata["general.architecture"]
    keys = ("block_count", "nextn_predict_layers", "embedding_length", "expert_count")
    blocks, drafting, hidden, experts = (metadata.get(f"{architecture}.{key}", 0) for key in keys)
    layers = blocks - drafting if isinstance(blocks, int) and isinstance(drafting, int) else None
    return {
        "architecture": architecture,
        "layer count": layers,
        "hidden size": hidden,
        "expert count": experts,
    }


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
