"""Compiles the .cu files with NVRTC, and keeps the results. It needs no GPU."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import xxhash
from cupy_backends.cuda.libs import nvrtc

from strata.shm.errors import StrataError
from strata.shm.folders import cache_folder

_FOLDER = Path(__file__).parent
_ROOT = _FOLDER.parent.parent


def compile_module(name: str, architecture: int, defines: Mapping[str, object]) -> bytes:
    """Returns the cubin of `name`.cu for sm_`architecture`."""
    # CuPy's own compiler adds -ftz=true, and the arithmetic contract keeps subnormals.
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false", "-default-device"]
    source = "".join(f"#define {key} {value}\n" for key, value in defines.items())
    source += f"#include <kernels/cuda/{name}.cu>\n"  # in quotes, the working directory would come first

    digest = xxhash.xxh3_128(repr((source, options, nvrtc.getVersion())).encode())
    for pattern in ("shm/*.h", "kernels/*/*.h", "kernels/cuda/*.cuh", f"kernels/cuda/{name}.cu"):
        for path in sorted(_ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    cached = cache_folder() / "kernels" / f"{name}-{digest.hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        return cached.read_bytes()

    cubin = _run_nvrtc(name, source, [*options, f"-I{_ROOT}"])
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        cached.parent.mkdir(parents=True, exist_ok=True)
        partial = cached.with_suffix(f".{os.getpid()}")
        partial.write_bytes(cubin)
        partial.replace(cached)
    return cubin


def _run_nvrtc(name: str, source: str, options: list[str]) -> bytes:
    program = nvrtc.createProgram(source, name, [], [])
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise StrataError(f"cannot compile {name}.cu ({error}):\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
