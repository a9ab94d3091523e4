"""Makes a large GPU take an older card's code paths, and use only some of its processors.

The memory and the link remain the large card's, so its times are a lower bound for the small one.
"""

import ctypes
import functools
from typing import Any

_STATIC_SHARED_BYTES = 1  # CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_PROCESSORS = 1  # CU_DEV_RESOURCE_TYPE_SM
_DEFAULT_STREAM = _NON_BLOCKING = 1  # CU_GREEN_CTX_DEFAULT_STREAM, CU_STREAM_NON_BLOCKING


def patch(gpu: Any, architecture: int, processors: int | None = None) -> None:
    """`architecture` is 86 for sm_86. Hopper hands out `processors` in multiples of 8."""
    start = gpu.Gpu.__init__

    def start_as_small_card(self: Any, index: int) -> None:
        start(self, index)
        _patch_compiler(self.architecture, architecture)
        _patch_queue(architecture, processors)
        self.architecture, self.processors = architecture, processors or self.processors
        self.overlaps &= architecture >= 90  # older code does not wait for the kernel before it
        self.name += f" as sm_{architecture}" + (f" with {processors} SMs" if processors else "")

    gpu.Gpu.__init__ = start_as_small_card


@functools.cache
def _patch_compiler(real: int, architecture: int) -> None:
    """Compiles the older card's source for the real card."""
    from strata.kernels.cuda import compiler

    module: Any = compiler
    run, folder = module._run_nvrtc, module.cache_folder

    def run_for_real_card(name: str, source: str, options: list[str], is_native: bool) -> Any:
        others = [option for option in options if not option.startswith("--gpu-architecture")]
        head = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {architecture}0\n"
        return run(name, head + source, [f"--gpu-architecture=sm_{real}", *others], is_native)

    module._run_nvrtc = run_for_real_card
    module.cache_folder = lambda: folder() / f"sm_{architecture}-on-sm_{real}"  # apart from genuine cubins


@functools.cache
def _patch_queue(architecture: int, processors: int | None) -> None:
    """Confines every stream to the processors, and refuses a launch that the older card would refuse."""
    from strata.kernels.cuda import queue, sizing

    module: Any = queue
    start, launch = module.Queue.__init__, module.Queue.launch

    def start_confined(self: Any, kernels: Any, overlaps: bool, priority: int = 0) -> None:
        start(self, kernels, overlaps, priority)
        if processors:
            stream, context = ctypes.c_void_p(), _green_context(module.runtime.getDevice(), processors)
            _call("cuGreenCtxStreamCreate", ctypes.byref(stream), context, _NON_BLOCKING, priority)
            self.stream = stream.value

    def checked_launch(self: Any, file: Any, kernel: str, *more: Any, shared_bytes: int = 0) -> None:
        static = module.driver.funcGetAttribute(_STATIC_SHARED_BYTES, self._kernels.find(file, kernel))
        if static + shared_bytes > sizing.most_shared_bytes(architecture):
            raise RuntimeError(f"{kernel} needs {static + shared_bytes} shared bytes on sm_{architecture}")
        launch(self, file, kernel, *more, shared_bytes=shared_bytes)

    module.Queue.__init__, module.Queue.launch = start_confined, checked_launch


@functools.cache
def _green_context(index: int, processors: int) -> ctypes.c_void_p:
    """CUDA's name for a context that has only part of a GPU."""
    whole, part, rest = (ctypes.create_string_buffer(4096) for _ in range(3))
    groups, description, context = ctypes.c_uint(1), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGetDevResource", index, whole, _PROCESSORS)
    _call("cuDevSmResourceSplitByCount", part, ctypes.byref(groups), whole, rest, 0, processors)
    _call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    _call("cuGreenCtxCreate", ctypes.byref(context), description, index, _DEFAULT_STREAM)
    return context


def _call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")
