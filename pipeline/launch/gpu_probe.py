"""Prints the CUDA devices as JSON, or given an index, that device's speed.

It runs as a script, so that no CUDA context outlives the question.
"""

import ctypes
import json
import sys
import time

_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76
_PROBE_BYTES = 256 << 20  # twice this is more than any L2 cache
_PROBE_COPIES = 16


def describe_devices() -> list[dict[str, object]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        _describe(driver, index) | {"peers": _peers(driver, index, count.value)}
        for index in range(count.value)
    ]


def _peers(driver: ctypes.CDLL, index: int, count: int) -> list[int]:
    def reaches(other: int) -> bool:
        answer = ctypes.c_int()
        return not driver.cuDeviceCanAccessPeer(ctypes.byref(answer), index, other) and bool(answer.value)

    return [other for other in range(count) if other != index and reaches(other)]


def _describe(driver: ctypes.CDLL, index: int) -> dict[str, object]:
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    name, context = ctypes.create_string_buffer(256), ctypes.c_void_p()
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):  # a full device has no room for it
        driver.cuCtxSetCurrent(context)
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return {
        "index": index,
        "name": name.value.decode(errors="replace"),
        "capability": major.value * 10 + minor.value,
        "cuda_major": version.value // 1000,
        "free_bytes": free.value,
        "total_bytes": total.value,
    }


def measure_speed(index: int) -> float:
    """The bytes that it reads and writes in a second, copying within its own memory."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with status {status}")

    context, free, total, start = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), index)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    size = min(_PROBE_BYTES, free.value >> 22 << 20)
    call("cuMemAlloc_v2", ctypes.byref(start), ctypes.c_size_t(2 * size))

    def seconds() -> float:
        began = time.perf_counter()
        for _ in range(_PROBE_COPIES):
            call("cuMemcpyDtoD_v2", ctypes.c_uint64(start.value + size), start, ctypes.c_size_t(size))
        call("cuCtxSynchronize")
        return time.perf_counter() - began

    return 2 * size * _PROBE_COPIES / min(seconds() for _ in range(4))


if __name__ == "__main__":
    print(json.dumps(measure_speed(int(sys.argv[1])) if sys.argv[1:] else describe_devices()))
