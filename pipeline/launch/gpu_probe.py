"""Asks the CUDA driver about its GPUs, and prints the answer as JSON.

It runs as a script with the standard library alone, so no CUDA context outlives the question,
and a driver that hangs or crashes cannot take the engine with it.
"""

import ctypes
import itertools
import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

_NO_DEVICE = 100
# Values of CUdevice_attribute.
_KERNEL_TIMEOUT, _MEMORY_KHZ, _MEMORY_BUS_BITS, _COMPUTE_MAJOR, _COMPUTE_MINOR = 17, 36, 37, 75, 76
_MAPPED = 2  # CU_MEMHOSTREGISTER_DEVICEMAP
_PATTERN_BYTES = 4 << 20
_PIECE_BYTES = 256 << 20  # RAM is pinned in pieces of this size
_PINNING_S = 15


class CudaError(Exception):
    def __init__(self, status: int, name: str) -> None:
        super().__init__(name)
        self.status = status


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise CudaError(status, (name.value or b"an unknown error").decode())

    def number(self, function: str, *arguments: object) -> int:
        self.call(function, byref(value := c_int()), *arguments)
        return value.value

    def text(self, function: str, index: int) -> str:
        self.call(function, value := ctypes.create_string_buffer(256), len(value), index)
        return value.value.decode(errors="replace")

    def use(self, index: int) -> c_void_p:
        """Makes the GPU's context current. It lasts until the script ends."""
        self.call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), index)
        self.call("cuCtxSetCurrent", context)
        return context

    def allocate(self, size: int) -> c_uint64:
        self.call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
        return address


def list_gpus(driver: Driver) -> list[dict[str, object]]:
    indices = range(driver.number("cuDeviceGetCount"))
    gpus = [_describe(driver, index) for index in indices]
    for index, gpu in enumerate(gpus):
        gpu["peers"] = [other for other in indices if other != index and _reaches(driver, index, other)]
    return gpus


def _describe(driver: Driver, index: int) -> dict[str, object]:
    def attribute(which: int) -> int:
        return driver.number("cuDeviceGetAttribute", which, index)

    free, total = c_size_t(), c_size_t()
    driver.call("cuDeviceTotalMem_v2", byref(total), index)
    try:
        driver.use(index)
        driver.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
    except CudaError:
        pass  # a full GPU has no room for a context, and so has nothing free
    return {
        "index": index,
        "name": driver.text("cuDeviceGetName", index),
        "bus_id": driver.text("cuDeviceGetPCIBusId", index).lower(),
        "capability": 10 * attribute(_COMPUTE_MAJOR) + attribute(_COMPUTE_MINOR),
        "cuda_major": driver.number("cuDriverGetVersion") // 1000,
        "free_bytes": free.value,
        "total_bytes": total.value,
        "bandwidth": 2 * 1000 * attribute(_MEMORY_KHZ) * attribute(_MEMORY_BUS_BITS) // 8,  # double data rate
        "has_desktop": bool(attribute(_KERNEL_TIMEOUT)),  # the watchdog runs where a display server does
    }


def _reaches(driver: Driver, index: int, other: int) -> bool:
    """Whether a pattern survives the trip to the other GPU and back.

    The driver's word is not enough: behind an IOMMU, peer access can corrupt data silently.
    """
    try:
        if not driver.number("cuDeviceCanAccessPeer", index, other):
            return False
        size, pattern = c_size_t(_PATTERN_BYTES), os.urandom(_PATTERN_BYTES)
        there, remote = driver.use(other), driver.allocate(_PATTERN_BYTES)
        here, sent, returned = driver.use(index), *(driver.allocate(_PATTERN_BYTES) for _ in range(2))
        driver.call("cuCtxEnablePeerAccess", there, 0)
        driver.call("cuMemcpyHtoD_v2", sent, pattern, size)
        driver.call("cuMemcpyPeer", remote, there, sent, here, size)
        driver.call("cuMemcpyPeer", returned, here, remote, there, size)
        driver.call("cuCtxSynchronize")
        driver.call("cuMemcpyDtoH_v2", result := ctypes.create_string_buffer(_PATTERN_BYTES), returned, size)
    except CudaError:
        return False
    return result.raw == pattern


def measure_link(driver: Driver, index: int, most_pinned_bytes: int) -> dict[str, object]:
    """How much RAM can be pinned, up to the given size, and how fast the GPU reads pinned RAM."""
    driver.use(index)
    target, size = driver.allocate(_PIECE_BYTES), c_size_t(_PIECE_BYTES)
    pieces: list[mmap.mmap] = []
    refused, deadline = False, time.monotonic() + _PINNING_S
    while not refused and len(pieces) * _PIECE_BYTES < most_pinned_bytes and time.monotonic() < deadline:
        piece = mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE)
        try:
            driver.call("cuMemHostRegister_v2", _address(piece), size, _MAPPED)
            pieces.append(piece)
        except CudaError:
            refused = True
    source = _address(pieces[0] if pieces else piece)
    seconds = _least_seconds(lambda: driver.call("cuMemcpyHtoD_v2", target, source, size))
    return {"pinned_bytes": len(pieces) * _PIECE_BYTES, "pin_refused": refused, "speed": size.value / seconds}


def _address(memory: mmap.mmap) -> c_void_p:
    return c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))


def _least_seconds(work: Callable[[], None]) -> float:
    moments = [time.perf_counter()]
    for _ in range(6):  # an idle link first has to come up to speed
        work()
        moments.append(time.perf_counter())
    return min(end - start for start, end in itertools.pairwise(moments))


def main(arguments: list[str]) -> dict[str, object]:
    try:
        driver = Driver()
        return (
            {"link": measure_link(driver, *map(int, arguments))} if arguments else {"gpus": list_gpus(driver)}
        )
    except OSError:  # no driver is installed
        return {}
    except CudaError as error:
        return {} if error.status == _NO_DEVICE else {"status": error.status, "error": str(error)}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1:])))
