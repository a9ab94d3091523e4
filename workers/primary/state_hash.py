"""A digest of a request's committed state, in logical order and without stale cells."""

import xxhash

from strata.kernels.abi import PAGE
from strata.kernels.backend import Backend


def hash_state(backend: Backend, places: list[int], positions: int) -> dict[str, str]:
    digest = xxhash.xxh3_128()
    for start, place in zip(range(0, positions, PAGE), places, strict=False):
        page = backend.read(backend.page_address(place), backend.program.page_bytes)
        for cells in backend.program.kv.first_cells(page, positions - start, backend.swaps_kv_axes):
            digest.update(cells.tobytes())
    return {"kv": digest.hexdigest()}
