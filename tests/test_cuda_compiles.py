"""Every CUDA kernel compiles, with every format, for the oldest cards and for the newest."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from strata.kernels.cuda.compiler import compile_module
from strata.kernels.cuda.modules import format_defines
from strata.kernels.formats import FORMATS

MODULES = {
    "attention": {"HEAD_DIM": 128, "GROUP": 8, "INT8": 1},
    "trunk": {"EXPERTS": 512},
    "experts": {"EXPERTS": 512},
}


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("name", MODULES)
def test_the_module_compiles(name, architecture):
    assert compile_module(name, architecture, MODULES[name]).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [75, 120])
def test_every_format_compiles(architecture):
    # A few at a time, since the compiler's time grows faster than a kernel's length.
    formats = list(FORMATS.values())
    batches = [format_defines(formats[first::8]) for first in range(8)]
    with ThreadPoolExecutor(4) as pool:
        cubins = list(pool.map(lambda defines: compile_module("matmul", architecture, defines), batches))
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
