"""Writes a GGUF file piece by piece, so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import TYPES_BY_NAME
from strata.model.gguf.header import Uint64s
from strata.model.progress import Progress
from strata.shm.errors import InputError

ALIGNMENT = 32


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
    """Python's int is stored as uint32, float as float32, and a list of ints as int32.

    The file reaches the disk before it gets its name, so it survives a power cut. Callers must not write one
    target from two processes at once.
    """
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    with after_header(target, metadata, tensors) as partial, partial.open("ab") as file:
        for tensor in tensors:
            for size in _append(file, tensor):
                done += size
                if progress:
                    progress(task, done, total)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def after_header(
    target: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]
) -> Iterator[Path]:
    """Yields a file that holds the header. Once the caller has added the tensors, it becomes `target`."""
    total = sum(tensor.nbytes for tensor in tensors)
    try:
        with _atomically(target) as partial:
            partial.write_bytes(b"")
            _require_space(target, total)
            _write_header(partial, metadata, tensors)
            yield partial
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"cannot write {total:,} bytes to {target}: {reason}", code="cannot_write") from None


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    # A fixed name lets the next attempt reclaim what a killed one left behind.
    partial = target.with_name(f"{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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
            key, value, kind, gguf.GGUFValueType.UINT64 if isinstance(value, Uint64s) else None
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
    file.write(bytes(-file.tell() % ALIGNMENT))
