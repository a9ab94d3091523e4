"""Writes a GGUF file piece by piece, so that it appears whole or not at all."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fcntl import LOCK_EX, flock
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.model.gguf.ggml_types import TYPES_BY_NAME
from strata.model.progress import Progress
from strata.shm.errors import InputError

_ALIGNMENT = 32
_WIDE_ARRAYS = (".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")


@dataclass(frozen=True)
class PendingTensor:
    name: str
    shape: tuple[int, ...]
    type_name: str
    pieces: Callable[[], Iterable[NDArray[Any]]]  # joined, they are the tensor's bytes

    @property
    def nbytes(self) -> int:
        return TYPES_BY_NAME[self.type_name].nbytes(self.shape)


def write_gguf(
    target: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    progress: Progress | None = None,
    task: str = "Writing",
) -> None:
    """Python's int is stored as uint32, float as float32, and a list of ints as int32, or as uint64
    where llama.cpp insists. The file reaches the disk before it gets its name, so it survives a power cut.
    """
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    with _after_header(target, metadata, tensors) as partial, partial.open("ab") as file:
        for tensor in tensors:
            for size in _append(file, tensor):
                done += size
                if progress:
                    progress(task, done, total)
        file.flush()
        os.fsync(file.fileno())


def write_scratch_gguf(
    target: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    progress: Progress | None = None,
    task: str = "Writing",
) -> None:
    """`write_gguf` for a file that is cheap to make again: every core fills it, and nothing is synced."""
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    with _after_header(target, metadata, tensors) as partial:
        sizes = (tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)
        *offsets, end = itertools.accumulate(sizes, initial=partial.stat().st_size)
        os.truncate(partial, end)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for size in pool.map(_fill, itertools.repeat(partial), offsets, tensors):
                done += size
                if progress:
                    progress(task, done, total)


@contextmanager
def _after_header(
    target: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]
) -> Iterator[Path]:
    total = sum(tensor.nbytes for tensor in tensors)
    try:
        with _atomically(target) as partial:
            _require_space(target, total)
            _write_header(partial, metadata, tensors)
            yield partial
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"cannot write {total:,} bytes to {target}: {reason}", code="cannot_write") from None


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Creates `path`, holds it against other processes, and removes it. A holder's death frees it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as file:
            flock(file, LOCK_EX)
            if not _still_names(path, file):  # the previous holder renamed or removed it
                continue
            try:
                yield
            finally:
                if _still_names(path, file):
                    path.unlink()
            return


def _still_names(path: Path, file: BinaryIO) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    return False


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    # A fixed name lets the next attempt reclaim what a killed one left behind.
    partial = target.with_name(f"{target.name}.partial")
    with exclusively(partial):
        os.truncate(partial, 0)
        yield partial
        partial.replace(target)


def _require_space(target: Path, size: int) -> None:
    free = shutil.disk_usage(target.parent).free
    if free < size:
        raise InputError(
            f"{target} needs {size:,} bytes, and its disk has {free:,} free", code="cannot_write"
        )


def _write_header(path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key == "general.architecture":
            continue
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(
            key, value, kind, gguf.GGUFValueType.UINT64 if key.endswith(_WIDE_ARRAYS) else None
        )
    for tensor in tensors:
        ggml_type = cast(gguf.GGMLQuantizationType, TYPES_BY_NAME[tensor.type_name].id)  # it lacks Q2_0
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        _pad(file)


def _append(file: BinaryIO, tensor: PendingTensor) -> Iterator[int]:
    start = file.tell()
    for piece in tensor.pieces():
        yield file.write(np.ascontiguousarray(piece).data)
    if file.tell() - start != tensor.nbytes:
        raise ValueError(f"{tensor.name} came to {file.tell() - start} bytes, not {tensor.nbytes}")
    _pad(file)


def _fill(path: Path, offset: int, tensor: PendingTensor) -> int:
    # Mapped, since writes to one file take turns.
    rest = np.asarray(np.memmap(path, np.uint8, "r+", offset, (tensor.nbytes,)))
    for piece in tensor.pieces():
        data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
        rest[: data.size] = data
        rest = rest[data.size :]
    if rest.size:
        raise ValueError(f"{tensor.name} lacks {rest.size} of its {tensor.nbytes} bytes")
    return tensor.nbytes


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
