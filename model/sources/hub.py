"""Lists and downloads a model on the Hugging Face hub, through the hub library's own cache."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from strata.model.gguf.weight_file import ReadableFile, WeightFile
from strata.model.progress import Progress
from strata.shm.errors import InputError

_TIMEOUT_S = 30


class HubRepository:
    """One revision of a repository. If the hub cannot be reached, it is what was downloaded before."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.gguf_architecture: str | None = None  # as the hub read it from a GGUF file's header
        self._sizes: dict[str, int | None] = {}
        self._snapshot: Path | None = None
        self._offline = False
        try:
            with self._explained():
                info = huggingface_hub.HfApi().model_info(name, files_metadata=True, timeout=_TIMEOUT_S)
        except InputError:
            self._snapshot, self._offline = _downloaded_snapshot(name), True
            if self._snapshot is None:
                raise
            found = [path for path in self._snapshot.rglob("*") if path.is_file()]
            self._sizes = {path.relative_to(self._snapshot).as_posix(): path.stat().st_size for path in found}
        else:
            self._sizes = {file.rfilename: file.size for file in info.siblings or []}
            self.gguf_architecture = (info.gguf or {}).get("architecture")
        self.files = sorted(self._sizes)

    def size(self, file: str) -> int:
        if (size := self._sizes[file]) is not None:
            return size
        with self._explained():  # mirrors leave sizes out of the listing
            return huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(self.name, file)).size or 0

    def download(self, files: list[str], progress: Progress | None = None) -> Path:
        """Returns the folder that holds them."""
        for file in files:
            with self._explained():
                path = huggingface_hub.hf_hub_download(
                    self.name,
                    file,
                    # The first file fixes the revision, so that a push meanwhile cannot mix two.
                    revision=self._snapshot.name if self._snapshot else None,
                    local_files_only=self._offline,
                    tqdm_class=_reporting_bar(f"Downloading {file}", progress),
                )
            self._snapshot = Path(path).parents[file.count("/")]
        assert self._snapshot is not None
        return self._snapshot

    def open(self, file: str) -> ReadableFile:
        """Reads parts of a file without downloading it."""
        if file not in self._sizes:
            raise InputError(f"{self.name} lacks the file {file}", code="model_not_found")
        if self._snapshot and (self._snapshot / file).exists():
            return WeightFile(self._snapshot / file)
        return _RemoteFile(self, file)

    def read(self, file: str, offset: int, size: int) -> bytes:
        url = huggingface_hub.hf_hub_url(
            self.name, file, revision=self._snapshot.name if self._snapshot else None
        )
        headers = build_hf_headers() | {
            "Range": f"bytes={offset}-{offset + size - 1}",
            "Accept-Encoding": "identity",
        }
        with (
            self._explained(),
            http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_S) as response,
        ):
            hf_raise_for_status(response)
            # A server without ranges would send the whole file.
            data: bytes = response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else b""
        if len(data) != size:
            problem = f"the hub did not send the {size:,} bytes of {self.name}/{file} from {offset:,} on"
            raise InputError(f"{problem}; download the file, and name its folder", code="download_failed")
        return data

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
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
    def __init__(self, repository: HubRepository, file: str) -> None:
        self._repository, self._file = repository, file
        self.path, self.size = Path(repository.name, file), repository.size(file)

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._repository.read(self._file, offset, size) if size else b"", np.uint8)


def _downloaded_snapshot(name: str) -> Path | None:
    folder = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
    try:
        snapshot = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return snapshot if snapshot.is_dir() else None


def _reporting_bar(task: str, progress: Progress | None) -> Any:
    """A stand-in for the library's progress bar that draws nothing and tells `progress` instead."""

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True, "file": io.StringIO()})  # type: ignore[no-untyped-call]

        def update(self, count: float | None = 1) -> None:
            self.n += count or 0
            if progress:
                progress(task, int(self.n), int(self.total or self.n))

        # With these two, a Xet download uses one bar for bytes written, and no second for bytes received.
        def update_transfer(self, count: int) -> None:
            self.update(0)

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            pass

    return Bar
