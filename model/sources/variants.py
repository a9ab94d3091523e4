"""The models that a folder or a repository offers, as their headers describe them. No weights are read."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import FORMATS
from strata.model.check import check_model
from strata.model.checkpoint.config import Config
from strata.model.convert.blueprint import planned_tensors, read_config
from strata.model.convert.checkpoint_tokenizer import TOKENIZER_FILES, tokenizer_metadata
from strata.model.gguf.header import read_header
from strata.model.gguf.names import gguf_sets, matching, table_file
from strata.model.gguf.reader import GgufFile, Tensor
from strata.model.gguf.weight_file import ReadableFile
from strata.model.sources.repository import Repository
from strata.shm.errors import InputError

_SIDE_NAME = re.compile(r"(?<![a-z])mmproj(?![a-z])|[.]imatrix[.]gguf$", re.IGNORECASE)
_SIDE_HEADER_BYTES = 256 << 10  # a side file has no vocabulary, so its header is far smaller than this
_PARALLEL_READS = 8


@dataclass(frozen=True)
class ModelVariant:
    name: str  # what picks it after the colon
    download_bytes: int
    header: Callable[[], GgufFile]  # raises InputError if the model cannot run


def gguf_variant(repository: Repository, shards: list[str]) -> ModelVariant:
    present = [file for file in _with_table(repository, shards) if file in repository.files]
    header = partial(checked, partial(open_header, repository, shards))
    return ModelVariant(PurePosixPath(shards[0]).name, sum(map(repository.missing_bytes, present)), header)


def conversion_variant(repository: Repository, quant: str) -> ModelVariant:
    def header() -> GgufFile:
        config = config_of(repository)
        folder = repository.download([name for name in TOKENIZER_FILES if name in repository.files])
        tokenizer_metadata(folder, config.vocab_size)  # refuses a tokenizer that is not supported
        return planned_conversion(repository.name, config, quant)

    weights = [file for file in repository.files if file.endswith(".safetensors") and "/" not in file]
    return ModelVariant(quant, sum(map(repository.missing_bytes, weights)), header)


def checked(open_file: Callable[[], GgufFile]) -> GgufFile:
    check_model(file := open_file())
    return file


def open_header(repository: Repository, shards: list[str]) -> GgufFile:
    if missing := [shard for shard in shards if shard not in repository.files]:
        raise InputError(f"{repository.name} lacks the shards {', '.join(missing)}", code="model_not_found")
    files = {repository.folder / name: repository.open(name) for name in _with_table(repository, shards)}
    return GgufFile(repository.folder / shards[0], files=files)


def config_of(repository: Repository) -> Config:
    return read_config(repository.download(["config.json"]) / "config.json", repository.name)


def model_sets(repository: Repository, quant: str | None) -> dict[str, list[str]]:
    """The shards of each GGUF model. Projectors, adapters and importance matrices are left out.

    Most say so in their names. Where the type would match several files, their headers decide.
    """
    sets = gguf_sets(file for file in repository.files if not _SIDE_NAME.search(PurePosixPath(file).name))
    if len(rivals := matching(sets, quant)) > 1:
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            for first, is_side in zip(
                rivals, pool.map(partial(_is_side_file, repository), rivals), strict=True
            ):
                if is_side:
                    del sets[first]
    return sets


def planned_conversion(name: str, config: Config, quant: str) -> GgufFile:
    planned = planned_tensors(config).items()
    return PlannedFile(name, config, {part: quant if each.is_matrix else "F32" for part, each in planned})


class PlannedFile(GgufFile):
    """The header of a file that is not written yet, without its tokenizer. `types` has each tensor's."""

    def __init__(self, name: str, config: Config, types: Mapping[str, str]) -> None:
        path = Path(name)
        self.paths, self.files = [path], {path: _Start(path, np.empty(0, np.uint8))}
        self.architecture, self.metadata = config.architecture, config.metadata()
        self.tensors = {
            part: Tensor(part, each.shape, types[part], path, 0, FORMATS[types[part]].nbytes(each.shape))
            for part, each in planned_tensors(config).items()
        }


class _Start(ReadableFile):
    """The first bytes of a file."""

    def __init__(self, path: Path, data: NDArray[np.uint8]) -> None:
        self.path, self.size, self._data = path, len(data), data

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        return self._data[offset : offset + size]


def _is_side_file(repository: Repository, name: str) -> bool:
    try:
        file = repository.open(name)
        metadata = read_header(_Start(file.path, file.read(0, min(file.size, _SIDE_HEADER_BYTES)))).metadata
    except InputError:  # a model's long header, or damage that opening it will name
        return False
    return metadata.get("general.architecture") == "clip" or metadata.get("general.type", "model") != "model"


def _with_table(repository: Repository, shards: list[str]) -> list[str]:
    table = table_file(shards[0], repository.files)
    return [*shards, table] if table else shards
