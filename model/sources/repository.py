"""A place that holds a model's files: a folder here, or a repository on the hub."""

from pathlib import Path
from typing import Protocol

from strata.model.gguf.weight_file import ReadableFile, WeightFile
from strata.model.progress import Progress
from strata.shm.errors import InputError


class Repository(Protocol):
    name: str
    files: list[str]
    folder: Path  # where the files are, or will be once they are downloaded

    def missing_bytes(self, file: str) -> int:
        """Its size, or 0 if it is here."""

    def open(self, file: str) -> ReadableFile:
        """Reads parts of a file without downloading it."""

    def download(self, files: list[str], progress: Progress | None = None) -> Path:
        """Returns `folder`."""

    def mark_current(self) -> None:
        """Tells other tools that this is the newest revision here."""


class Folder(Repository):
    """A repository whose files are here already."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.folder, self.name = path, name or str(path)
        self.files = [file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*.gguf"))]

    def missing_bytes(self, file: str) -> int:
        return 0

    def open(self, file: str) -> ReadableFile:
        return WeightFile(self.folder / file)

    def download(self, files: list[str], progress: Progress | None = None) -> Path:
        if missing := [file for file in files if not (self.folder / file).exists()]:
            raise InputError(f"{self.name} lacks {', '.join(missing)}", code="model_not_found")
        return self.folder

    def mark_current(self) -> None:
        pass
