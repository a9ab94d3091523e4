"""A CUDA stream that launches kernels by name."""

import ctypes
from typing import Any

from cupy.cuda import driver, runtime

Grid = int | tuple[int, ...]


class Kernels:
    def __init__(self, cubins: dict[str, bytes]) -> None:
        self._modules = {name: driver.moduleLoadData(cubin) for name, cubin in cubins.items()}
        self._functions: dict[str, int] = {}

    def find(self, name: str) -> int:
        """`name` is module.kernel."""
        if name not in self._functions:
            module, kernel = name.split(".")
            self._functions[name] = driver.moduleGetFunction(self._modules[module], kernel)
        return self._functions[name]


class Queue:
    def __init__(self, kernels: Kernels) -> None:
        self.stream: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._kernels = kernels
        self._event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)

    def launch(self, name: str, grid: Grid, threads: int, *arguments: Any, shared_bytes: int = 0) -> None:
        """An argument is a ctypes value, or an int for a 32-bit one."""
        values = [ctypes.c_int(value) if isinstance(value, int) else value for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        function = self._kernels.find(name)
        driver.launchKernel(
            function, *blocks, threads, 1, 1, shared_bytes, self.stream, ctypes.addressof(pointers), 0
        )

    def follow(self, other: "Queue") -> None:
        """What is launched here from now on waits for what has been launched there."""
        runtime.eventRecord(self._event, other.stream)
        runtime.streamWaitEvent(self.stream, self._event)
