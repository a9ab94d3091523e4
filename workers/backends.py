"""The table of back ends. Each is imported only when it is opened: only a GPU's worker may load CuPy."""

from __future__ import annotations

import ctypes
import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from strata.kernels.graph.program import Program
    from strata.kernels.offload.exchange import Exchange
    from strata.kernels.offload.helper import Helper
    from strata.kernels.runtime.backend import Backend
    from strata.workers.specs import DeviceSpec, RunSpec

BackendName = Literal["cuda", "cpu"]


@dataclass(frozen=True)
class BackendKind:
    is_gpu: bool  # it has memory of its own, and reaches RAM over a link
    load_ahead: Callable[[], None]  # what a worker can do before it knows its task; it must take no VRAM
    open_backend: Callable[[Program, RunSpec], Backend]  # for a primary or a stage
    open_helper: Callable[[Exchange, DeviceSpec, RunSpec], Helper]  # for a helper or a peer


def _load_cpu() -> None:
    from strata.kernels.quant.codebooks import codebooks

    codebooks()


def _cpu_backend(program: Program, run: RunSpec) -> Backend:
    from strata.kernels.cpu.backend import CpuBackend

    return CpuBackend(program, run.isa, run.device.threads if run.device else run.threads, run.spin)


def _cpu_helper(exchange: Exchange, device: DeviceSpec, run: RunSpec) -> Helper:
    from strata.kernels.cpu.helper import CpuHelper

    return CpuHelper(exchange, exchange.layout.helpers.index(device.name), run.isa, device.threads)


def _load_cuda() -> None:
    # Starting the driver takes about as long as the imports, and needs no GIL.
    threading.Thread(target=ctypes.CDLL("libcuda.so.1").cuInit, args=(0,), name="cuInit", daemon=True).start()
    importlib.import_module("strata.kernels.cuda.backend")
    _load_cpu()  # the modules' sources contain the codebooks


def _cuda_backend(program: Program, run: RunSpec) -> Backend:
    from strata.kernels.cuda.backend import CudaBackend

    assert run.device
    return CudaBackend(program, run.device.index)


def _cuda_helper(exchange: Exchange, device: DeviceSpec, run: RunSpec) -> Helper:
    from strata.kernels.cuda.helper import CudaHelper

    return CudaHelper(exchange, exchange.layout.helpers.index(device.name), device.index)


BACKENDS: dict[BackendName, BackendKind] = {
    "cpu": BackendKind(False, _load_cpu, _cpu_backend, _cpu_helper),
    "cuda": BackendKind(True, _load_cuda, _cuda_backend, _cuda_helper),
}
