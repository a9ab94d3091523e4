"""Tells binary formats by their first bytes, whatever the file's name, and unpacks compressed files."""

import bz2
import contextlib
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO, Any, Literal

from strata.shm.errors import InputError

MAX_SHARED_STRINGS_BYTES = 1 << 30  # a workbook's table of texts is held in memory

_MAGIC_BYTES = 512
_TAR_MAGIC, _TAR_MAGIC_OFFSET = (b"ustar\0", b"ustar  \0"), 257
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office document; save it as .xlsx or CSV",
    b"{\\rtf": "rich text; save it as plain text",
    b"%PDF-": "a PDF; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


@dataclass(frozen=True)
class Unpacked:
    kind: Literal["text", "parquet", "workbook"]
    suffix: str  # of the name inside: .csv for a.csv.gz
    open: Callable[[], IO[bytes]]  # a new reader from the start; only the newest may be used


def unpack(file: IO[bytes], name: str) -> Unpacked:
    """`file` must be seekable, and stays open."""

    def rewound() -> IO[bytes]:
        reader = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
        reader.seek(0)
        return reader

    magic, path = rewound().read(_MAGIC_BYTES), PurePath(name.lower())
    if magic.startswith(b"PK\x03\x04"):
        return _unzip(rewound())
    if magic.startswith(b"PAR1"):
        return Unpacked("parquet", "", rewound)
    for pattern, decompress in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            suffix = path.with_suffix("").suffix or path.suffix
            return _text(suffix, lambda: decompress(rewound()))  # noqa: B023
    return _text(path.suffix, rewound)


@contextlib.contextmanager
def unpacking() -> Iterator[None]:
    """Gives every error of reading, decompressing and decoding a plain message."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        problem = getattr(error, "strerror", None) or f"the file is damaged or cut short ({error})"
        raise InputError(problem) from None
    except UnicodeDecodeError as error:
        raise InputError(f"the file is not valid {error.encoding} text", "invalid_encoding") from None


def _text(suffix: str, open_bytes: Callable[[], IO[bytes]]) -> Unpacked:
    magic = open_bytes().read(_MAGIC_BYTES)
    for start, problem in _REFUSED.items():
        if magic.startswith(start):
            raise InputError(f"the file is {problem}")
    if magic.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):  # a large one would pass for text
        raise InputError("the file is a tar archive; unpack it")
    return Unpacked("text", suffix, open_bytes)


def _unzip(file: IO[bytes]) -> Unpacked:
    archive = zipfile.ZipFile(file)
    sizes = {member.filename: member.file_size for member in archive.infolist() if not member.is_dir()}
    if any(name.startswith("xl/workbook") and name.endswith(".xml") for name in sizes):
        if max(size for name, size in sizes.items() if "worksheets/" not in name) > MAX_SHARED_STRINGS_BYTES:
            raise InputError("the workbook holds more than 1 GiB of text; save it as CSV")
        return Unpacked("workbook", "", lambda: file)
    names = [name for name in sizes if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise InputError(
            f"the file is a zip archive of {len(names)} files; unpack it, "
            "or if it is a spreadsheet, save it as .xlsx or CSV"
        )
    try:
        return _text(PurePath(names[0].lower()).suffix, lambda: archive.open(names[0]))
    except RuntimeError as error:  # a password, or an unknown method
        raise InputError(f"cannot unpack it: {error}") from None


def _zstandard(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _zstandard,
}
