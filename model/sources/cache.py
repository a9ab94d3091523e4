"""Keeps converted checkpoints, and remembers which file each hub id led to."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock

from strata.model.convert.checkpoint_tokenizer import TOKENIZER_FILES
from strata.model.convert.converter import FORMAT_VERSION, convert, convert_mtp
from strata.model.convert.safetensors_folder import weight_file_names
from strata.model.gguf.reader import GgufFile
from strata.model.progress import Progress
from strata.shm.errors import InputError
from strata.shm.folders import cache_folder


def converted(
    folder: Path,
    origin: str,
    quant: str,
    progress: Progress | None,
    before_work: Callable[[], None],
    mtp: bool = False,
) -> Path:
    """The folder's conversion, made now if need be. It replaces older ones of the same origin and type."""
    prefix = "mtp-" if mtp else ""
    family = _digest(prefix + origin, quant)
    entry = cache_folder() / "models" / f"{family}-{_digest(FORMAT_VERSION, _file_states(folder))}"
    target = entry / f"{prefix}{Path(origin).name}-{quant}.gguf"
    if _opens(target):
        return target
    before_work()
    try:
        with FileLock(entry.with_name(f"{family}.lock")):
            if not _opens(target):  # another process may have made it while we waited
                for stale in entry.parent.glob(f"{family}-*"):
                    shutil.rmtree(stale)
                (convert_mtp if mtp else convert)(folder, target, quant, progress)
    except OSError as error:
        raise _cannot_write(error) from None
    return target


@contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """An empty folder, which one process has at a time. The next use reclaims what a killed one left."""
    folder = cache_folder() / "models" / f"scratch-{_digest(purpose)}"
    try:
        with FileLock(folder.with_suffix(".lock")):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise _cannot_write(error) from None


def recall(source: str) -> Path | None:
    """The file that a hub source led to, unless the hub library has fetched a newer revision since."""
    try:
        record = json.loads(_record_path(source).read_text())
        path, snapshot = Path(record["path"]), Path(record["snapshot"])
        newest = snapshot.parent.parent / "refs" / "main"
        if newest.exists() and newest.read_text().strip() != snapshot.name:
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return path if _opens(path) else None


def remember(source: str, path: Path, snapshot: Path) -> None:
    record = _record_path(source)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"source": source, "path": str(path), "snapshot": str(snapshot)}))
    except OSError:
        pass  # a missing or torn record only costs the next start a question to the hub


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
