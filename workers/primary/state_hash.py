"""A digest of a request's committed state, in logical order and without stale cells."""

import numpy as np
import xxhash

from strata.kernels.abi import PAGE
from strata.kernels.backend import Backend


def hash_state(backend: Backend, places: list[int], positions: int) -> dict[str, str]:
    layers, kv_heads, head_dim = backend.program.kv_shape
    digest = xxhash.xxh3_128()
    for start, place in zip(range(0, positions, PAGE), places, strict=False):
        cells = min(PAGE, positions - start)
        page = backend.read(backend.page_address(place), backend.program.page_bytes).view(np.uint16)
        halves = page.reshape(layers * kv_heads, 2, PAGE * head_dim)
        for part in range(2):  # K, then V
            if backend.swaps_kv_axes == (part == 0):
                by_cell = halves[:, part].reshape(-1, head_dim, PAGE).swapaxes(1, 2)
            else:
                by_cell = halves[:, part].reshape(-1, PAGE, head_dim)
            digest.update(by_cell[:, :cells].tobytes())
    return {"kv": digest.hexdigest()}
