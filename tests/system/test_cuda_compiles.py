"""Without a GPU: every launch names a kernel that NVRTC compiles, and fits that kernel."""

import functools
import re

import pytest

pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs the cuda12 or cuda13 extra")

from cuda_plans import LIMITS, SHARED_BYTES, planned_launches
from cupy_backends.cuda.libs import nvrtc
from tiny_models import retype

from strata.kernels.cuda.compiler import compile_all, compile_module
from strata.kernels.cuda.expert_gemm_launches import gemm_modules
from strata.kernels.cuda.expert_gemv_launches import gemv_module
from strata.kernels.cuda.modules import Target, module
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.quant.formats import FORMATS
from strata.model.architectures import ARCHITECTURES, trace_model
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import StrataError

UNKNOWN_ARCHITECTURE = 76  # so NVRTC stops at sm_75's PTX, which is quick and can be read


@pytest.fixture
def unoptimized(monkeypatch):
    """NVRTC is then six times quicker, and kernels keep their parameters, bounds and shared arrays."""
    if nvrtc.getVersion() >= (12, 9):
        run = nvrtc.compileProgram
        monkeypatch.setattr(
            nvrtc, "compileProgram", lambda program, options: run(program, [*options, "--Ofast-compile=max"])
        )


@functools.cache
def kernels_in(ptx):
    """By name: the sizes of its parameters, its most threads, and its static shared memory."""
    ptx, kernels = ptx.decode(), {}
    shared = {name: int(size) for name, size in re.findall(r"\.shared .* (\S+)\[(\d+)\];", ptx)}
    _, *parts = re.split(r"\.(?:entry|func) +(?:\(.*?\) )?(\w+)", ptx)
    functions = dict(zip(parts[::2], parts[1::2], strict=True))
    for name in re.findall(r"\.entry (\w+)", ptx):
        parameters, body = functions[name].split(")", 1)
        found = re.findall(r"\.[busf](\d+) .*?(?:\[(\d+)\])?,?\n", parameters)
        sizes = tuple(int(bits) // 8 * int(count or 1) for bits, count in found)
        threads = int(re.search(r"\.maxntid (\d+)", body)[1])
        kernels[name] = sizes, threads, sum(shared.get(each, 0) for each in symbols_used(name, functions))
    return kernels


def symbols_used(kernel, functions):
    """By the kernel, and by the functions that it calls."""
    used, new = set(), {kernel}
    while new:
        used |= new
        new = {symbol for each in new for symbol in re.findall(r"\b_Z\w+", functions.get(each, ""))} - used
    return used


def check_against_kernels(path):
    launches = planned_launches(Target(trace_model(GgufFile(path), LIMITS)[0], 75, processors=30))
    compiled = compile_all({launch.module for launch in launches}, UNKNOWN_ARCHITECTURE)
    for launch in launches:
        sizes, most_threads, static_bytes = kernels_in(compiled[launch.module])[launch.kernel]
        assert launch.argument_sizes == sizes and launch.threads <= most_threads, launch
        assert launch.shared_bytes + static_bytes <= SHARED_BYTES[75], launch


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architectures_launches_fit_their_kernels(architecture, tiny_gguf):
    check_against_kernels(tiny_gguf(architecture, "Q8_0"))


@pytest.mark.usefixtures("unoptimized")
def test_launches_for_gate_and_up_of_two_types_fit_their_kernels(tiny_gguf, tmp_path):
    check_against_kernels(retype(tiny_gguf("qwen3moe", "Q8_0"), tmp_path / "mixed.gguf", {"up_exps": "Q4_0"}))


@pytest.mark.parametrize("architecture", [75, 120])
def test_every_kind_of_module_compiles_for_the_oldest_cards_and_the_newest(architecture, tiny_gguf):
    program, _ = trace_model(GgufFile(tiny_gguf("qwen4exp", "Q8_0")), LIMITS)
    modules = [*Target(program, architecture, 30).modules(), module("helper")]
    one_of_each = {(each.file, dict(each.defines).get("KIND")): each for each in modules}
    assert all(cubin[:4] == b"\x7fELF" for cubin in compile_all(one_of_each.values(), architecture).values())


@pytest.mark.slow
def test_every_format_compiles():
    """A format's own code is the same on every card."""
    shapes = [ExpertShape(kind, kind, 2560, 768) for kind in FORMATS.values()]
    for kernel, modules in {
        "down_gemv": [gemv_module(shape.down, shape) for shape in shapes],
        "down_gemm": [gemm_modules(shape, 64)[-1] for shape in shapes],
    }.items():
        assert all(kernel in kernels_in(ptx) for ptx in compile_all(modules, UNKNOWN_ARCHITECTURE).values())


def test_a_card_that_is_newer_than_nvrtc_gets_ptx_and_an_older_one_a_reason():
    assert re.search(rb"\.target sm_1\d\d", compile_module(module("helper"), 990))
    with pytest.raises(StrataError, match=r"sm_30\) is too old"):
        compile_module(module("helper"), 30)
