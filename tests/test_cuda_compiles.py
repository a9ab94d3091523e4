"""Every CUDA kernel compiles for the oldest cards and for the newest, and every format for one of them."""

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from strata.kernels.cuda.compiler import compile_module
from strata.kernels.cuda.modules import format_defines
from strata.kernels.formats import FORMATS

MODULES = {
    "attention": {"HEAD_DIM": 128, "GROUP": 8, "KV_HEADS": 2, "INT8": 1, "BUDGET": 512, "RESIDENT": 1},
    "indexer": {"DIM": 128, "HEADS": 4},
    "mixers": {"DELTA_DIM": 128},
    "trunk": {"EXPERTS": 512},
    "experts": {"EXPERTS": 512},
    "helper": {},
    "embed": format_defines(list(FORMATS.values())[::4]),
}


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("name", MODULES)
def test_the_module_compiles(name, architecture):
    assert compile_module(name, architecture, MODULES[name]).startswith(b"\x7fELF")


# A few formats at a time, since the compiler's time grows faster than a kernel's length. A format's own code
# is the same on every card, so the architectures take turns.
@pytest.mark.parametrize("first", range(8))
def test_the_formats_compile(first):
    defines = format_defines(list(FORMATS.values())[first::8])
    assert compile_module("matmul", (75, 120)[first % 2], defines).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kind", ["LONE", "NARROW", "WIDE"])
def test_the_trunks_matmuls_compile(kind, architecture):
    defines = format_defines([FORMATS["BF16"], FORMATS["Q8_0"]]) | {"KIND": kind}
    assert compile_module("trunk_matmul", architecture, defines).startswith(b"\x7fELF")
