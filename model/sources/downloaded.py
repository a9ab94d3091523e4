"""Notes which files of the hub's shared cache Strata fetched, so that it never removes another tool's."""

import contextlib
import shutil
from pathlib import Path

import msgspec
import xxhash

from strata.shm.folders import cache_folder


class Downloaded(msgspec.Struct):
    repository: str
    file: str  # its name there
    blob: str  # the content, named by its ETag
    link: str  # in the revision's folder
    mtime_ns: int | None = None  # once it is whole. A file with another was fetched again by another tool

    @property
    def partial(self) -> Path:
        return Path(f"{self.blob}.incomplete")

    @property
    def content(self) -> Path | None:
        """The file that holds what Strata fetched, if that still exists."""
        if self.mtime_ns is None:
            return self.partial if self.partial.exists() else None
        for path in (Path(self.blob), Path(self.link)):  # without symbolic links, the second is the file
            with contextlib.suppress(OSError):
                if path.stat().st_mtime_ns == self.mtime_ns:
                    return path
        return None

    def begin(self) -> None:
        """Also drops the unfinished downloads of this file that can never be resumed."""
        for other in downloads():
            is_same_file = (other.repository, other.file) == (self.repository, self.file)
            if is_same_file and other.mtime_ns is None and other.blob != self.blob:
                other.remove()
        for abandoned in self.partial.parent.glob(f"{Path(self.blob).name}.*.incomplete"):
            abandoned.unlink()  # the hub library's; the caller holds its lock
        self._save()

    def finish(self) -> None:
        self.mtime_ns = Path(self.link).stat().st_mtime_ns
        self._save()

    def remove(self) -> None:
        root = Path(self.blob).parents[1]
        if content := self.content:
            links = [path for path in root.glob("snapshots/*/**/*") if path.resolve() == content.resolve()]
            for path in (*links, content):
                path.unlink(missing_ok=True)
            if not any(
                path.is_file() for part in ("blobs", "snapshots") for path in (root / part).rglob("*")
            ):
                shutil.rmtree(root)
        self._path().unlink(missing_ok=True)

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # without the note, the file only counts as another tool's
            self._path().parent.mkdir(parents=True, exist_ok=True)
            self._path().write_bytes(msgspec.json.encode(self))

    def _path(self) -> Path:
        return cache_folder() / "downloads" / f"{xxhash.xxh3_64_hexdigest(self.blob.encode())}.json"


def downloads() -> list[Downloaded]:
    notes = []
    for path in sorted((cache_folder() / "downloads").glob("*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            notes.append(msgspec.json.decode(path.read_bytes(), type=Downloaded))
    return notes
