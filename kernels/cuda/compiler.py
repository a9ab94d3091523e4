"""Compiles the .cu files with NVRTC, and keeps the results. It needs no GPU."""

import contextlib
import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from cupy_backends.cuda.libs import nvrtc

from strata.kernels.cuda.modules import Module
from strata.shm.errors import StrataError
from strata.shm.folders import cache_folder

_FOLDER = Path(__file__).parent
_ROOT = _FOLDER.parent.parent


def compile_all(modules: Iterable[Module], architecture: int) -> dict[Module, bytes]:
    distinct = list(dict.fromkeys(modules))
    _headers()  # or each thread would read them
    with ThreadPoolExecutor() as pool:
        images = pool.map(lambda module: compile_module(module, architecture), distinct)
        return dict(zip(distinct, images, strict=True))


def compile_module(module: Module, architecture: int) -> bytes:
    """Returns a cubin or, for a GPU that is newer than NVRTC, PTX for the driver to compile."""
    name, known = module.file, _best_known(architecture)
    is_native = known == architecture
    target = f"{'sm' if is_native else 'compute'}_{known}"
    # CuPy's own compiler adds -ftz=true, and the arithmetic contract keeps subnormals.
    options = [f"--gpu-architecture={target}", "--std=c++17", "--fmad=false", "-default-device"]
    source = "".join(f"#define {key} {value}\n" for key, value in module.defines)
    source += f"#include <kernels/cuda/{name}.cu>\n"  # in quotes, the working directory would come first

    digest = xxhash.xxh3_128(repr((source, options, nvrtc.getVersion())).encode())
    digest.update(_headers())
    digest.update((_FOLDER / f"{name}.cu").read_bytes())
    cached = cache_folder() / "kernels" / f"{name}-{digest.hexdigest()}.{'cubin' if is_native else 'ptx'}"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    image = _run_nvrtc(name, source, [*options, f"-I{_ROOT}"], is_native)
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        cached.parent.mkdir(parents=True, exist_ok=True)
        partial = cached.with_suffix(f".{os.getpid()}")
        partial.write_bytes(image)
        partial.replace(cached)
    return image


@functools.cache
def _headers() -> bytes:
    """All that a module may include."""
    patterns = ("shm/*.h", "kernels/*/*.h", "kernels/cuda/*.cuh")
    return b"".join(path.read_bytes() for pattern in patterns for path in sorted(_ROOT.glob(pattern)))


def _best_known(architecture: int) -> int:
    """The newest architecture that NVRTC knows and that this GPU can run."""
    if older := [known for known in nvrtc.getSupportedArchs() if known <= architecture]:
        return int(max(older))
    raise StrataError(f"this GPU (sm_{architecture}) is too old for the installed NVRTC")


def _run_nvrtc(name: str, source: str, options: list[str], is_native: bool) -> bytes:
    program = nvrtc.createProgram(source, name, [], [])
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program) if is_native else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise StrataError(f"cannot compile {name}.cu ({error}):\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
