"""Writes a GGUF file piece by piece, so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fcntl import LOCK_EX, flock
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.model.ggml_types import TYPES_BY_NAME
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
    durable: bool = True,
) -> None:
    """Python's int is stored as uint32, float as float32, and a list of ints as int32, or as uint64
    where llama.cpp insists.

    A `durable` file reaches the disk before it gets its name, so that it survives a power cut.
    """
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    try:
        with _atomically(target) as partial:
            _require_space(target, total)
            _write_header(partial, metadata, tensors)
            with partial.open("ab") as file:
                for tensor in tensors:
                    for size in _append(file, tensor):
                        done += size
                        if progress:
                            progress(task, done, total)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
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


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
