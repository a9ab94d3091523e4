"""Reads the experts from the model file into the arena, in the kernels' tiled layout."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from strata.kernels import native
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.model.weights import ExpertRange, Weights
from strata.shm.segment import Bytes


def load_experts(
    weights: Weights, layout: ExpertLayout, arena: Bytes, threads: int, progress: Callable[[int], None]
) -> None:
    layers = layout.native_layers()

    def read(part: ExpertRange, expert: int) -> Bytes:
        return weights.file.read(part.tensor, part.start + expert * part.stride, part.size)

    def load(key: int) -> int:
        index, expert = divmod(key, layout.experts)
        layer, source = layers[index], weights.expert_sources[index]
        blob = arena[layer.offset + expert * layer.blob_bytes :]
        matrices = [read(part, expert) for part in source.matrices]
        native.host().tile_expert(ctypes.byref(layer), *map(native.address, matrices), native.address(blob))
        for part, offset in source.floats:
            blob[offset : offset + part.size] = read(part, expert)
        return int(layer.blob_bytes)

    with ThreadPoolExecutor(threads) as pool:
        done = 0
        for key, size in enumerate(pool.map(load, range(layout.layers * layout.experts))):
            done += size
            if (key + 1) % layout.experts == 0:
                progress(done)
