"""A CUDA stream that launches kernels by name."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from cupy.cuda import driver, runtime

from strata.kernels.cuda.modules import Module
from strata.kernels.cuda.sizing import Grid, ceil


class Kernels:
    def __init__(self, images: dict[Module, bytes]) -> None:
        self._modules = {module: driver.moduleLoadData(image) for module, image in images.items()}
        self._functions: dict[tuple[Module, str], int] = {}
        self._shared_limits: dict[int, int] = {}
        self._processors, self._processor_bytes, self._processor_threads = (
            runtime.deviceGetAttribute(attribute, runtime.getDevice()) for attribute in _PROCESSOR_SIZES
        )

    def find(self, module: Module, kernel: str) -> int:
        if (module, kernel) not in self._functions:
            self._functions[module, kernel] = driver.moduleGetFunction(self._modules[module], kernel)
        return self._functions[module, kernel]

    def allow_shared(self, function: int, size: int) -> None:
        """The limit only grows, since earlier launches may still wait in a graph."""
        if size > self._shared_limits.get(function, _PLAIN_SHARED_BYTES):
            driver.funcSetAttribute(function, _MOST_SHARED_BYTES, size)
            self._shared_limits[function] = size

    def suits_common_carveout(self, function: int, blocks: int, threads: int, shared_bytes: int) -> bool:
        """Whether that much shared memory holds as many of its blocks as a processor would get."""
        sharing = min(ceil(blocks, self._processors), self._processor_threads // threads)
        size = shared_bytes + driver.funcGetAttribute(_STATIC_SHARED_BYTES, function) + _RESERVED_BYTES
        return bool(100 * sharing * size <= _COMMON_CARVEOUT * self._processor_bytes)


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),  # the grid, the block and shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


_MAY_START_EARLY = _Attribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PLAIN_SHARED_BYTES = 32 * 1024  # a block gets 48 KiB without asking, but that includes its static arrays
_USE_NODE_PRIORITY = ctypes.c_uint64(8)  # CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
_STATIC_SHARED_BYTES = 1  # CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_RESERVED_BYTES = 1024  # of shared memory, for each block
_PROCESSOR_SIZES = (16, 81, 39)  # device attributes: their number, and each one's shared bytes and threads

# A processor splits its memory into L1 and shared memory, and must be idle to change that. So kernels that
# run side by side ask for the same percentage.
_CARVEOUT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_COMMON_CARVEOUT, _GEMM_CARVEOUT, _DEFAULT_CARVEOUT = 43, 100, -1


class Queue:
    def __init__(self, kernels: Kernels, overlaps: bool, priority: int = 0) -> None:
        """With `overlaps`, a kernel starts while the one before it runs; see common.cuh."""
        self.stream: int = runtime.streamCreateWithPriority(runtime.streamNonBlocking, priority)
        self._kernels = kernels
        self._events: dict[int | None, int] = {}
        self._runs_beside = priority != 0
        self._overlaps = overlaps
        self.has_short_kernels = True
        self._after_kernel = False

    def launch(
        self, module: Module, kernel: str, grid: Grid, threads: int, *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """An argument is a ctypes value, or an int for a 32-bit one."""
        values = [ctypes.c_int(value) if isinstance(value, int) else value for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        function, sizes = self._kernels.find(module, kernel), (*blocks, threads, 1, 1, shared_bytes)
        self._kernels.allow_shared(function, shared_bytes)
        if self.has_short_kernels:
            is_common = self._kernels.suits_common_carveout(
                function, math.prod(blocks), threads, shared_bytes
            )
            carveout = _COMMON_CARVEOUT if is_common else _DEFAULT_CARVEOUT
        else:
            carveout = _GEMM_CARVEOUT if self._runs_beside else _DEFAULT_CARVEOUT
        driver.funcSetAttribute(function, _CARVEOUT, carveout)
        if self._overlaps and self.has_short_kernels and self._after_kernel:
            config = _LaunchConfig(sizes, self.stream, ctypes.pointer(_MAY_START_EARLY), 1)
            driver.check_status(
                _driver().cuLaunchKernelEx(ctypes.byref(config), ctypes.c_void_p(function), pointers, None)
            )
        else:
            driver.launchKernel(function, *sizes, self.stream, ctypes.addressof(pointers), 0)
        self._after_kernel = True

    def end_overlap(self) -> None:
        """The next kernel starts only when the last one has ended."""
        self._after_kernel = False

    def follow(self, other: "Queue") -> None:
        """What is launched here from now on waits for what has been launched there."""
        self.follow_mark(other.mark())

    def mark(self, name: int | None = None) -> int:
        """Stands for what has been launched so far, until the next mark of the same name."""
        if name not in self._events:
            self._events[name] = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self._events[name], self.stream)
        return self._events[name]

    def follow_mark(self, mark: int) -> None:
        runtime.streamWaitEvent(self.stream, mark)
        self._after_kernel = False

    def capture(self, launch_all: Callable[[], None]) -> int:
        """Records the launches as a graph that is ready to be replayed."""
        self._after_kernel = False
        runtime.streamBeginCapture(self.stream)
        launch_all()
        graph = runtime.streamEndCapture(self.stream)
        handle = ctypes.c_void_p()  # without the flag, the copies would queue behind a matmul's blocks
        instantiate = _driver().cuGraphInstantiateWithFlags
        runtime.check_status(instantiate(ctypes.byref(handle), ctypes.c_void_p(graph), _USE_NODE_PRIORITY))
        executable = handle.value or 0
        runtime.graphDestroy(graph)
        runtime.graphUpload(executable, self.stream)
        runtime.streamSynchronize(self.stream)
        return executable


@functools.cache
def _driver() -> ctypes.CDLL:
    """For the functions that CuPy has no binding for."""
    return ctypes.CDLL("libcuda.so.1")
