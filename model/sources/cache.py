"""Keeps converted checkpoints, and remembers which file each hub id led to."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash
from filelock import FileLock

from strata.model.checkpoint.safetensors_folder import weight_file_names
from strata.model.convert.checkpoint_tokenizer import TOKENIZER_FILES
from strata.model.convert.converter import FORMAT_VERSION, convert, convert_mtp
from strata.model.gguf.reader import GgufFile
from strata.model.progress import Progress
from strata.shm.errors import InputError
from strata.shm.folders import cache_folder

MTP_OF = "the MTP layer of "  # before the source, in the record of `model.mtp`


class Record(msgspec.Struct):
    """The file that a hub source led to."""

    source: str
    path: str
    snapshot: str  # the revision's folder in the hub's cache

    @property
    def file(self) -> Path:
        return Path(self.path)

    def is_superseded(self) -> bool:
        """Whether this same model has since been fetched from a newer revision, perhaps by another tool."""
        snapshot = Path(self.snapshot)
        try:
            newest = snapshot.with_name((snapshot.parents[1] / "refs" / "main").read_text().strip())
        except (OSError, ValueError):
            return False
        own = self.file.relative_to(snapshot) if self.file.is_relative_to(snapshot) else "config.json"
        return newest != snapshot and (newest / own).exists()


def converted(
    folder: Path,
    origin: str,
    quant: str,
    progress: Progress | None,
    before_work: Callable[[], object],
    mtp: bool = False,
) -> Path:
    """The folder's conversion, made now if need be. It replaces older ones of the same origin and type."""
    target = _target(origin, quant, mtp, _file_states(folder))
    if not _opens(target):
        before_work()
        _make(target, lambda: (convert_mtp if mtp else convert)(folder, target, quant, progress))
    return target


def converted_mtp(
    fetch: Callable[[Path], None], repository: str, revision: str, quant: str, progress: Progress | None
) -> Path:
    """The sidecar of a checkpoint on the hub. `fetch` writes its tensors into a temporary folder."""
    target = _target(repository, quant, True, revision)

    def fetch_and_convert() -> None:
        (folder := target.with_name("checkpoint")).mkdir(parents=True, exist_ok=True)
        fetch(folder)  # if it is interrupted, the folder stays for the next attempt
        try:
            convert_mtp(folder, target, quant, progress)
        finally:
            shutil.rmtree(folder)

    _make(target, fetch_and_convert)
    return target


def conversions_folder() -> Path:
    """It has a folder for each conversion."""
    return cache_folder() / "models"


def recall(source: str) -> Record | None:
    record = _read_record(_record_path(source))
    return record if record and _opens(record.file) else None


def records() -> dict[Path, Record]:
    found = {path: _read_record(path) for path in (cache_folder() / "sources").glob("*.json")}
    return {path: record for path, record in found.items() if record}


def remember(source: str, path: Path, snapshot: Path) -> None:
    record = _record_path(source)
    with suppress(OSError):  # a missing or torn record only costs the next start a question to the hub
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(msgspec.json.encode(Record(source, str(path), str(snapshot))))


def _target(origin: str, quant: str, mtp: bool, version: object) -> Path:
    prefix = "mtp-" if mtp else ""
    entry = f"{_digest(prefix + origin, quant)}-{_digest(FORMAT_VERSION, version)}"
    return conversions_folder() / entry / f"{prefix}{Path(origin).name}-{quant}.gguf"


def _make(target: Path, write: Callable[[], None]) -> None:
    """One process writes at a time, after removing older versions."""
    family = target.parent.name.partition("-")[0]
    try:
        with FileLock(conversions_folder() / f"{family}.lock"):
            if not _opens(target):  # another process may have made it while we waited
                for stale in set(conversions_folder().glob(f"{family}-*")) - {target.parent}:
                    shutil.rmtree(stale)
                write()
    except OSError as error:
        raise _cannot_write(error) from None


def _read_record(path: Path) -> Record | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None


def _cannot_write(error: OSError) -> InputError:
    problem = f"cannot write to {cache_folder()}: {error.strerror}; XDG_CACHE_HOME moves the cache"
    return InputError(problem, code="cannot_write")


def _record_path(source: str) -> Path:
    return cache_folder() / "sources" / f"{_digest(FORMAT_VERSION, source)}.json"


def _file_states(folder: Path) -> list[tuple[str, int, int]]:
    paths = [folder / name for name in ("config.json", *TOKENIZER_FILES, *weight_file_names(folder))]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())[:12]


def _opens(path: Path) -> bool:
    try:
        GgufFile(path)
    except InputError:
        return False
    return True
