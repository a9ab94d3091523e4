"""Finds the compiled libraries, and chooses the instruction set."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import strata.kernels
from strata.kernels.abi import DECLARATIONS
from strata.kernels.quant.codebooks import codebooks
from strata.shm.errors import InputError, StrataError


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


@functools.cache
def host() -> ctypes.CDLL:
    """What needs no vector instructions: the planner, the exchange and tiling."""
    return _load("host")


def cpu_kernels(isa: str) -> ctypes.CDLL:
    return _cpu_kernels(choose_isa(isa))


def supported_isas() -> list[str]:
    """The fastest first."""
    builds = ("avx512", "avxvnni", "avx2")
    return [isa for isa in builds if getattr(host(), f"supports_{isa}")()] + ["portable"]


def choose_isa(isa: str) -> str:
    supported = supported_isas()
    if isa not in ("auto", *supported):
        raise InputError(f'cpu.isa is "{isa}", but this processor runs only {" and ".join(supported)}')
    return supported[0] if isa == "auto" else isa


@functools.cache
def _cpu_kernels(isa: str) -> ctypes.CDLL:
    library = _load(isa)
    for kind, book in codebooks().items():
        library.set_codebook(kind.id, address(book.levels), address(book.entries))
    return library


def _load(name: str) -> ctypes.CDLL:
    # An editable install has two folders for this package: the source, and what was built.
    paths = [Path(folder) / f"libstrata_{name}.so" for folder in strata.kernels.__path__]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise StrataError(f"{paths[0].name} is missing; install the package again to build it")
    library = ctypes.CDLL(str(path))
    fingerprint = getattr(library, "abi_fingerprint", None)
    if not fingerprint or fingerprint() & 0xFFFFFFFF != DECLARATIONS.fingerprint:
        raise StrataError(f"{path} was built from other headers; install the package again to rebuild it")
    for function_name, (result, arguments) in DECLARATIONS.functions.items():
        if function := getattr(library, function_name, None):  # each library has only some
            function.restype, function.argtypes = result, arguments
    return library
