"""An NVIDIA GPU as a helper or peer. helper_thread.cpp replays the graphs that are recorded here."""

import ctypes
import functools
from ctypes import c_void_p

import numpy as np
from cupy.cuda import driver
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.abi import LIST_ENTRY_BYTES, WORK_BYTES
from strata.kernels.cuda.compiler import compile_all
from strata.kernels.cuda.expert_launches import GEMV_ROWS, expert_modules, item_rows, launch_items
from strata.kernels.cuda.gpu import Gpu
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.queue import Kernels, Queue
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.expert_files import ExpertFiles
from strata.kernels.offload.helper import Helper
from strata.shm.segment import Bytes

_MODULE = module("helper")
_COPY_BLOCKS = 64  # enough to fill the link, and few enough to leave the other lane room
_DRIVER_CALLS = {
    "launch_graph": "cuGraphLaunch",
    "copy_to_device": "cuMemcpyHtoDAsync_v2",
    "query_stream": "cuStreamQuery",
}


class CudaHelper(Helper):
    def __init__(self, exchange: Exchange, number: int, index: int) -> None:
        super().__init__(exchange, number)
        self._gpu = gpu = Gpu(index)
        self.description, self.pinned = gpu.name, gpu.pinned
        self.pinned.require(exchange.memory)
        modules = [each for shape in self._layout.shapes for each in expert_modules(self._layout, shape)]
        kernels = Kernels(compile_all([*modules, _MODULE], gpu.architecture))
        self._fills = Queue(kernels, overlaps=False)
        batch_rows = exchange.layout.max_rows
        sizes = [min(rows, batch_rows) for rows in (1, 4, GEMV_ROWS, batch_rows)]
        lanes = [_Lane(gpu, kernels, self._layout, batch_rows) for _ in range(abi.HELPER_STREAMS)]
        self._graphs = (c_void_p * (self._layout.layers * abi.GRAPH_SIZES * abi.HELPER_STREAMS))()
        self._recordings = [
            (lane, self._layout.shapes.index(shape), rows)  # layers of one shape share their graphs
            for shape in self._layout.shapes
            for rows in sizes
            for lane in lanes
        ]
        library = ctypes.CDLL("libcuda.so.1")
        self._thread = abi.CudaHelperSetup(
            **{field: ctypes.cast(getattr(library, name), c_void_p) for field, name in _DRIVER_CALLS.items()},
            memory=ctypes.addressof(self._memory),
            graphs=ctypes.addressof(self._graphs),
            fill_stream=self._fills.stream,
            stream=tuple(lane.queue.stream for lane in lanes),
            round=tuple(native.address(lane.round) for lane in lanes),
            most_rows=tuple(sizes),
            piece_rows=tuple(item_rows(self._layout, rows) for rows in sizes),
        )

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()

    def start(self, arena: Bytes, offsets: NDArray[np.int64], files: ExpertFiles) -> int:
        cache_bytes = super().start(arena, offsets, files)
        graphs = {
            (lane, *what): lane.record(self._memory.cache, *what)
            for lane, *what in dict.fromkeys(self._recordings)
        }
        self._graphs[:] = [graphs[recording] for recording in self._recordings]
        return cache_bytes

    def _allocate(self, size: int) -> int:
        return self._gpu.allocate(size, self._fills.stream)

    def _copy(self, target: int, source: int, size: int) -> None:
        self._gpu.copy(target, source, size, self._fills.stream)

    def _mapped(self, memory: Bytes) -> int:
        return self._gpu.mapped(memory)

    def _open(self, handle: bytes, index: int) -> int:
        return self._gpu.open_exported(handle, index)

    def _serve(self, spin_ns: int, idle_ns: int) -> bool:
        busy = native.host().serve_as_cuda_helper(
            ctypes.byref(self._thread), self._exchange.pointer, spin_ns, idle_ns
        )
        driver.check_status(self._thread.error)
        return bool(busy)


class _Lane:
    """A stream, with the buffers of one round."""

    def __init__(self, gpu: Gpu, kernels: Kernels, layout: ExpertLayout, batch_rows: int) -> None:
        self._gpu, self.queue = gpu, Queue(kernels, gpu.overlaps, priority=-1)
        self.round = gpu.pinned_memory(ctypes.sizeof(abi.Round))
        self._layout = layout
        self._round = c_void_p(gpu.mapped(self.round))
        allocate = functools.partial(gpu.allocate, stream=self.queue.stream)
        self._return = c_void_p(allocate(self.round.nbytes))
        entry_bytes = {
            "lists": LIST_ENTRY_BYTES,
            "operand": max(shape.operand_bytes for shape in layout.shapes),
            "gate_up": max(shape.gate_up_bytes for shape in layout.shapes),
            "activated": max(shape.activated_bytes for shape in layout.shapes),
            "products": max(4 * shape.hidden for shape in layout.shapes),
        }
        self._buffers = {
            name: allocate(size * self._entries(batch_rows)) for name, size in entry_bytes.items()
        }
        self._buffers["work"] = allocate(WORK_BYTES)

    def record(self, cache: int, layer: int, rows: int) -> int:
        """The graph for a round of a batch of up to so many rows."""
        shape, entries = self._layout.shapes[layer], self._entries(rows)
        args = abi.ExpertsArgs(
            shape=self._layout.native_layers()[layer],
            cache=cache,
            max_entries=entries,
            layer=layer,
            **self._buffers,
        )
        args.exchange.top_k = 1  # each entry has its own copy of the operand
        both, blocks = (args, self._round, self._return), min(entries, _COPY_BLOCKS)

        def launch_all() -> None:
            self.queue.launch(_MODULE, "take_round", blocks, 256, *both, shape.operand_bytes)
            launch_items(self.queue, self._gpu, args, self._layout, item_rows(self._layout, rows))
            self.queue.launch(_MODULE, "return_rows", blocks, 256, *both)

        return self.queue.capture(launch_all)

    def _entries(self, rows: int) -> int:
        return min(rows * self._layout.top_k, int(abi.ROUND_ENTRIES))
