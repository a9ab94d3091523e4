"""Downloads a file so that an interruption costs nothing. The hub library would start again from byte 0."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from strata.model.sources.downloaded import Downloaded
from strata.shm.errors import InputError
from strata.shm.sizes import size

TIMEOUT_S = 30
RETRY_WAITS_S = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # after failures in a row that brought no new byte
_REQUEST_BYTES = 4 << 30  # the hub does not send a very large file in one response
_MOST_SKIPPED_BYTES = 64 << 20  # for reading a header from a server that ignores ranges
_TRY_AGAIN = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a large file


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    etag: str


def download(remote: Remote, note: Downloaded, lock: Path, show: Callable[[int, int], None]) -> None:
    """Fetches the blob unless it is here, and links it into its snapshot."""
    blob, link = Path(note.blob), Path(note.link)
    try:
        with FileLock(lock):
            if link.exists():  # another process fetched it while we waited
                return
            if is_new := not blob.exists():
                note.begin()
                blob.parent.mkdir(parents=True, exist_ok=True)
                _complete(remote, note.partial, show)
                note.partial.replace(blob)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # it may dangle
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # a file system without links, such as exFAT
                (shutil.move if is_new else shutil.copyfile)(blob, link)
            if is_new:
                note.finish()
    except OSError as error:
        if error.errno is None:  # the hub library's errors are OSErrors too
            raise
        problem = f"cannot write to {blob.parents[2]}: {error.strerror}; HF_HOME moves the hub's cache"
        raise InputError(problem, code="cannot_write") from None


def read_range(url: str, offset: int, count: int) -> bytes:
    return b"".join(_pieces(url, offset, offset + count, _MOST_SKIPPED_BYTES))


def _complete(remote: Remote, partial: Path, show: Callable[[int, int], None]) -> None:
    with partial.open("a+b") as file:
        if file.tell() > remote.size:
            file.truncate(0)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        done, free = file.tell(), shutil.disk_usage(partial.parent).free
        if remote.size - done > free:
            raise InputError(
                f"the download needs {size(remote.size - done)}, and {partial.parents[2]} has {size(free)} "
                "free; see `strata models`, or move that cache with HF_HOME",
                code="cannot_write",
            )
        show(done, remote.size)
        for piece in _pieces(remote.url, done, remote.size, most_skipped=remote.size):
            done += file.write(piece)
            digest.update(piece)
            show(done, remote.size)
        file.flush()
        os.fsync(file.fileno())
    if _SHA256.fullmatch(remote.etag) and digest.hexdigest() != remote.etag:
        partial.unlink()
        raise InputError(f"{remote.url} arrived damaged (its SHA-256 differs); try again", "download_failed")


def _pieces(url: str, start: int, end: int, most_skipped: int) -> Iterator[bytes]:
    """The bytes from `start` to `end`, over as many connections as it takes."""
    waits = iter(RETRY_WAITS_S)
    while start < end:
        try:
            for piece in _request(url, start, min(end, start + _REQUEST_BYTES), most_skipped):
                start, waits = start + len(piece), iter(RETRY_WAITS_S)
                yield piece
        except InputError:
            raise
        except Exception as error:  # which HTTP client's errors come through depends on the library's version
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
            if status and status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRY_AGAIN:
                raise
            if (wait := next(waits, None)) is None:
                problem = (
                    f"the download of {url} failed at byte {start:,} ({error}); the same command resumes it"
                )
                raise InputError(problem, code="download_failed") from error
            time.sleep(wait)


def _request(url: str, start: int, end: int, most_skipped: int) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # else the whole file
        if start - position > most_skipped:
            problem = f"the server does not send parts of {url}; download the file, and name its folder"
            raise InputError(problem, code="download_failed")
        for piece in response.iter_bytes():
            if wanted := piece[max(start - position, 0) : end - position]:
                yield wanted
            if (position := position + len(piece)) >= end:
                return
    raise ConnectionError("the response ended early")
