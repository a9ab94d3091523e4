"""Every CUDA kernel compiles for the oldest cards and for the newest, and every format for one of them."""

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from strata.kernels.cuda.compiler import compile_module
from strata.kernels.cuda.modules import compile_all, expert_defines, format_defines
from strata.kernels.quant.formats import FORMATS

HEADS = {"HEAD_DIM": 64, "GROUP": 8, "KV_HEADS": 2}
MODULES = {
    "attention:dense": HEADS | {"INT8": 0, "BUDGET": 0, "RESIDENT": 0, "STAGED": 1},
    "attention:sparse": HEADS | {"INT8": 1, "BUDGET": 512, "RESIDENT": 1, "STAGED": 0},
    "indexer": {"DIM": 128, "HEADS": 4},
    "mixers": {"DELTA_DIM": 128, "STREAM_PARTS": 2},
    "trunk": {"EXPERTS": 512},
    "experts": {"EXPERTS": 512},
    "helper": {},
    "embed": format_defines(list(FORMATS.values())[::4]),
}


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("name", MODULES)
def test_the_module_compiles(name, architecture):
    assert compile_all({name: MODULES[name]}, architecture)[name].startswith(b"\x7fELF")


# A format's own code is the same on every card, so the architectures take turns.
def test_every_format_compiles():
    for turn, architecture in enumerate((75, 120)):
        modules = {
            f"expert_matmul:{kind.name}": expert_defines(kind, 2560)
            for kind in list(FORMATS.values())[turn::2]
        }
        assert all(cubin.startswith(b"\x7fELF") for cubin in compile_all(modules, architecture).values())


@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kind", ["GEMV", "GEMM_SMALL", "GEMM"])
def test_the_trunks_matmuls_compile(kind, architecture):
    defines = format_defines([FORMATS["BF16"], FORMATS["Q8_0"]]) | {"KIND": kind, "ROWS": 2}
    assert compile_module("trunk_matmul", architecture, defines).startswith(b"\x7fELF")
