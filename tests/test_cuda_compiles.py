"""Every CUDA kernel compiles, with every format, for the oldest cards and for those with newer instructions."""

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from strata.kernels.cuda.compiler import compile_module
from strata.kernels.cuda.modules import format_defines
from strata.kernels.formats import FORMATS

MODULES = {
    "matmul": format_defines(list(FORMATS.values())),
    "attention": {"HEAD_DIM": 128, "GROUP": 8, "INT8": 1},
    "trunk": {"EXPERTS": 512},
    "experts": {"EXPERTS": 512},
}


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("name", MODULES)
def test_the_module_compiles(name, architecture):
    assert compile_module(name, architecture, MODULES[name]).startswith(b"\x7fELF")
