"""Encodes a stream of float weights in a ggml type, on several cores and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

_MOST_THREADS = 6  # more would only wait for the GIL


def quantized(pieces: Iterable[NDArray[np.float32]], type_name: str) -> Iterator[NDArray[Any]]:
    """Each piece's encoding, in order. A piece must hold whole blocks."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    pending: deque[Future[NDArray[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            # The library works 16 rows at a time, so one long row spares it many small calls.
            pending.append(pool.submit(gguf.quantize, piece.reshape(1, -1), ggml_type))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
