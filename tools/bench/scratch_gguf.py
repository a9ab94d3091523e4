"""Writes a GGUF file that is cheap to make again: every core fills it, and nothing is synced."""

import itertools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from strata.model.gguf.writer import ALIGNMENT, PendingTensor, after_header
from strata.model.progress import Progress


def write_scratch_gguf(
    target: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    progress: Progress | None = None,
    task: str = "Writing",
) -> None:
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    with after_header(target, metadata, tensors) as partial:
        sizes = (tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors)
        *offsets, end = itertools.accumulate(sizes, initial=partial.stat().st_size)
        os.truncate(partial, end)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for size in pool.map(_fill, itertools.repeat(partial), offsets, tensors):
                done += size
                if progress:
                    progress(task, done, total)


def _fill(path: Path, offset: int, tensor: PendingTensor) -> int:
    # Through a mapping, because the kernel serializes write() calls on one file.
    rest = np.asarray(np.memmap(path, np.uint8, "r+", offset, (tensor.nbytes,)))
    for piece in tensor.pieces():
        data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
        rest[: data.size] = data
        rest = rest[data.size :]
    if rest.size:
        raise ValueError(f"{tensor.name} lacks {rest.size} of its {tensor.nbytes} bytes")
    return tensor.nbytes
