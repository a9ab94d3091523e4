"""The models that a folder or a repository variants, and their sizes, from listings and headers alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from strata.model.convert.config import Config
from strata.model.convert.converter import converted_sizes
from strata.model.gguf.header import read_header
from strata.model.gguf.names import table_file
from strata.model.gguf.reader import NGRAM_TABLE
from strata.model.gguf.weight_file import ReadableFile, WeightFile
from strata.model.progress import Progress
from strata.shm.errors import InputError


class Repository(Protocol):
    name: str
    files: list[str]
    gguf_architecture: str | None  # if it is known without opening a file

    def size(self, file: str) -> int: ...

    def open(self, file: str) -> ReadableFile: ...

    def download(self, files: list[str], progress: Progress | None = None) -> Path: ...


class Folder:
    """A repository whose files are here already."""

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)
        self.files = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*.gguf"))]
        self.gguf_architecture: str | None = None

    def size(self, file: str) -> int:
        return self.open(file).size

    def open(self, file: str) -> ReadableFile:
        return WeightFile(self._path / file)

    def download(self, files: list[str], progress: Progress | None = None) -> Path:
        return self._path


@dataclass(frozen=True)
class ModelVariant:
    name: str
    files: list[str]  # none for a conversion
    file_bytes: int
    table_bytes: int  # of the n-gram table, which stays on disk

    @property
    def loaded_bytes(self) -> int:
        return self.file_bytes - self.table_bytes


def conversion_variant(config: Config, quant: str) -> ModelVariant:
    sizes = converted_sizes(config, quant)
    return ModelVariant(f"the checkpoint as {quant}", [], sum(sizes.values()), sizes.get(NGRAM_TABLE, 0))


def gguf_variant(repository: Repository, shards: list[str]) -> ModelVariant:
    if missing := [shard for shard in shards if shard not in repository.files]:
        raise InputError(f"{repository.name} lacks the shards {', '.join(missing)}", code="model_not_found")
    sizes, table_bytes = {shard: repository.size(shard) for shard in shards}, 0
    if repository.gguf_architecture in (None, "qwen4exp"):
        largest_first = sorted(shards, key=sizes.__getitem__, reverse=True)
        table_bytes = next(filter(None, (_table_bytes(repository.open, shard) for shard in largest_first)), 0)
        if not table_bytes and (table := table_file(shards[0], repository.files)):
            table_bytes = sizes[table] = repository.size(table)
    return ModelVariant(shards[0], list(sizes), sum(sizes.values()), table_bytes)


def _table_bytes(open_file: Callable[[str], ReadableFile], shard: str) -> int:
    try:
        entries = read_header(open_file(shard)).entries
    except InputError:  # the whole file counts then, and loading says what is wrong with it
        return 0
    return sum(entry.type.nbytes(entry.shape) for entry in entries if entry.name == NGRAM_TABLE)
