"""A repository on the Hugging Face hub. Its files go into the hub's cache, which other tools share."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import huggingface_hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from numpy.typing import NDArray

from strata.model.gguf.weight_file import ReadableFile, WeightFile
from strata.model.progress import Progress
from strata.model.sources.download import TIMEOUT_S, Remote, download, read_range
from strata.model.sources.downloaded import Downloaded
from strata.model.sources.repository import Repository
from strata.shm.errors import InputError

_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # a revision and an ETag become file names


class HubRepository(Repository):
    """The revision that is current when it is made, so that a push meanwhile cannot mix two."""

    def __init__(self, name: str) -> None:
        self.name, self._root = name, _cache_of(name)
        with self._explained():
            info = huggingface_hub.HfApi().model_info(name, files_metadata=True, timeout=TIMEOUT_S)
            self._revision = _plain(info.sha)
        self.folder = self._root / "snapshots" / self._revision
        self._sizes = {
            file.rfilename: file.size for file in info.siblings or [] if _is_inside(file.rfilename)
        }
        self.files = sorted(self._sizes)
        self._remote = functools.cache(self._describe)

    def missing_bytes(self, file: str) -> int:
        return 0 if (self.folder / file).exists() else self._size(file)

    def open(self, file: str) -> ReadableFile:
        if (self.folder / file).exists():
            return WeightFile(self.folder / file)
        return _RemoteFile(self, file, self._size(file))

    def read(self, file: str, offset: int, size: int) -> bytes:
        with self._explained():
            return read_range(self._url(file), offset, size)

    def download(self, files: list[str], progress: Progress | None = None) -> Path:
        for file in files:
            if (self.folder / file).exists():
                continue
            remote = self._remote(file)
            note = Downloaded(
                self.name, file, str(self._root / "blobs" / remote.etag), str(self.folder / file)
            )
            lock = self._root.parent / ".locks" / self._root.name / f"{remote.etag}.lock"  # the library's own
            show = (
                functools.partial(progress, f"Downloading {file}") if progress else lambda done, total: None
            )
            with self._explained():
                download(remote, note, lock, show)
        return self.folder

    def mark_current(self) -> None:
        with suppress(OSError):  # a cache that is only readable still serves
            (self._root / "refs").mkdir(exist_ok=True)
            (self._root / "refs" / "main").write_text(self._revision)

    def _size(self, file: str) -> int:
        return self._sizes.get(file) or self._remote(file).size  # mirrors leave sizes out of the listing

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, file, revision=self._revision)

    def _describe(self, file: str) -> Remote:
        if file not in self._sizes:
            raise InputError(f"{self.name} lacks the file {file}", code="model_not_found")
        with self._explained():
            found = huggingface_hub.get_hf_file_metadata(self._url(file), timeout=TIMEOUT_S)
            if found.size is None:
                raise OSError(f"it gives no size for {file}")
            return Remote(self._url(file), found.size, _plain(found.etag))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except errors.GatedRepoError:
            problem = f"{self.name} is gated: ask for access on its hub page, then run `hf auth login`"
            raise InputError(problem, code="download_failed") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = f"{self.name} is neither a file or folder here nor a model that the hub lets you read"
            raise InputError(problem, code="model_not_found") from None
        except Exception as error:  # which HTTP client's errors come through depends on the library's version
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            problem = (
                f"{self.name} is not a file or folder here, and fetching it from the hub failed: {reason}"
            )
            raise InputError(problem, code="download_failed") from error


class _RemoteFile(ReadableFile):
    def __init__(self, repository: HubRepository, file: str, size: int) -> None:
        self._repository, self._file = repository, file
        self.path, self.size = Path(repository.name, file), size

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._repository.read(self._file, offset, size) if size else b"", np.uint8)


def snapshots(name: str) -> list[Path]:
    """The folders of the revisions that were downloaded before: the current one, then the latest first."""
    root, current = _cache_of(name), ""
    with suppress(OSError):
        current = (root / "refs" / "main").read_text().strip()
    folders = root.glob("snapshots/*")
    return sorted(folders, key=lambda folder: (folder.name == current, folder.stat().st_mtime), reverse=True)


def _cache_of(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=name, repo_type="model")


def _plain(name: str | None) -> str:
    if name is None or not _PLAIN_NAME.fullmatch(name):
        raise OSError(f"it gave {name!r} as a revision or an ETag")
    return name


def _is_inside(file: str) -> bool:
    return not file.startswith("/") and ".." not in PurePosixPath(file).parts
