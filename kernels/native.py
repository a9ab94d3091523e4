"""Finds the compiled libraries, and chooses the instruction set."""

import ctypes
import functools
from ctypes import c_bool, c_int, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import strata.kernels
from strata.kernels.quant.codebooks import codebooks
from strata.shm.errors import InputError, StrataError

_P = c_void_p
_Signatures = dict[str, tuple[Any, ...]]  # the result, then the arguments

_HOST: _Signatures = {
    "supports_avx2": (c_bool,),
    "supports_avx512": (c_bool,),
    "tile_matrix": (None, c_int, _P, c_int, c_int, _P),
    "tile_expert": (None, _P, _P, _P, _P, _P),
    "gather_ngrams": (c_int, _P, _P, _P, _P),
    "fill_rope": (None, ctypes.c_double, c_int, c_int, _P),
    "exchange_header_bytes": (c_int64,),
    "exchange_helper_queue_bytes": (c_int64,),
    "exchange_mailbox_bytes": (c_int64, c_int),
    "exchange_fault": (c_uint32, _P),
    "exchange_start_step": (None, _P, c_uint32, c_int, c_int64, c_int, c_int),
    "exchange_record": (None, _P, c_int, c_uint32, c_int, c_int64, c_int64),
    "exchange_drain": (c_bool, _P, c_uint32),
    "exchange_tally": (None, _P, c_int, _P, _P, _P),
    "bell_ring": (None, _P, c_uint32),
    "bell_wait": (c_bool, _P, c_uint32, c_int64, c_int64),
    "planner_create": (_P, _P, _P),
    "planner_destroy": (None, _P),
    "helper_round_bytes": (c_int64,),
    "serve_as_cuda_helper": (c_bool, _P, _P, c_int64, c_int64),
    "planner_serve": (c_bool, _P, c_int, c_int64, c_int64),
    "planner_plan": (c_int, _P, c_int, _P, c_int, _P, c_int, c_int, c_int64, _P, _P),
    "planner_replay": (None, _P, _P, _P, _P, c_int, c_int, _P),
    "schedule_phase": (None, _P, c_int, _P, c_int, c_int, c_int64, _P, _P),
}
_OPS = (
    "embed norm matmul attention index gate experts sample activate streams agreement gather convolve delta"
)
_CPU: _Signatures = {
    "set_codebook": (None, c_int, _P, _P),
    "machine_create": (_P, c_int, c_int64, _P),
    "machine_destroy": (None, _P),
    "machine_run": (None, _P),
    "machine_select": (None, _P, c_int),
    "probe_experts": (None, _P, _P, _P, c_int, _P),
    "probe_reading": (c_uint32, _P, _P, c_int),
    "serve_as_helper": (c_bool, _P, _P, _P, _P, c_int64, c_int64),
    "serve_misses": (c_bool, _P, _P, c_int, _P, c_int64, c_int64, c_int64),
    **{f"record_{op}": (None, _P, _P) for op in _OPS.split()},
}


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


@functools.cache
def host() -> ctypes.CDLL:
    """What needs no vector instructions: the planner, the exchange and tiling."""
    return _load("host", _HOST)


def cpu_kernels(isa: str) -> ctypes.CDLL:
    return _cpu_kernels(choose_isa(isa))


def supported_isas() -> list[str]:
    """The fastest first."""
    return [isa for isa in ("avx512", "avx2") if getattr(host(), f"supports_{isa}")()] + ["portable"]


def choose_isa(isa: str) -> str:
    supported = supported_isas()
    if isa not in ("auto", *supported):
        raise InputError(f'cpu.isa is "{isa}", but this processor runs only {" and ".join(supported)}')
    return supported[0] if isa == "auto" else isa


@functools.cache
def _cpu_kernels(isa: str) -> ctypes.CDLL:
    library = _load(isa, _CPU)
    for kind, book in codebooks().items():
        library.set_codebook(kind.id, address(book.levels), address(book.entries))
    return library


def _load(name: str, signatures: _Signatures) -> ctypes.CDLL:
    # An editable install has two folders for this package: the source, and what was built.
    paths = [Path(folder) / f"libstrata_{name}.so" for folder in strata.kernels.__path__]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise StrataError(f"{paths[0].name} is missing; install the package again to build it")
    library = ctypes.CDLL(str(path))
    for function, (result, *arguments) in signatures.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library
