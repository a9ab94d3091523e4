"""Files as llama.cpp's tools leave them, and beside its logits."""

import shutil

import llama_cpp_oracle as oracle
import numpy as np
import pytest
from bare import Bare
from oracle import row_errors
from tiny_configs import WINDOW
from tiny_models import DENSE_POSITIONS, HYBRIDS
from topologies import DEVICES

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.tools.bench.scratch_gguf import write_scratch_gguf

needs_tools = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's tools on PATH")
IN_OLDER_BUILDS = ("glm4moe", "minimax-m2", "gpt-oss", "gemma4", "deepseek2")  # such as conda-forge's
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def logits(backend, path, ids=oracle.IDS):
    return Bare(backend, path).read(0, ids, [*range(0, len(ids), 64), len(ids)])


def assert_agree(found, expected, median):
    """Both where attention is dense and where it is sparse. Near ties make a few rows differ more."""
    errors = row_errors(found, expected)
    assert np.median(errors[:DENSE_POSITIONS]) < median
    assert np.median(errors[DENSE_POSITIONS:]) < median


def merged(source, target, wholes=tuple(MERGED)):
    file = GgufFile(source)
    tensors = {
        name: PendingTensor(name, t.shape, t.type_name, lambda t=t: [file.read(t)])
        for name, t in file.tensors.items()
    }
    for block in range(7):
        for whole in wholes:
            names = [f"blk.{block}.{part}.weight" for part in MERGED[whole]]
            if all(name in file.tensors for name in names):
                apart = [tensors.pop(name) for name in names]
                data = np.concatenate([t.pieces()[0].reshape(*t.shape[:-1], -1) for t in apart], axis=-2)
                name, shape = f"blk.{block}.{whole}.weight", (*data.shape[:-1], apart[0].shape[-1])
                tensors[name] = PendingTensor(name, shape, apart[0].type_name, lambda data=data: [data])
    write_scratch_gguf(target, file.metadata, list(tensors.values()))
    return target


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("backend", DEVICES)
def test_merged_and_separate_tensors_give_the_same_bits(backend, architecture, tiny_gguf, tmp_path):
    separate = tiny_gguf(architecture, "Q8_0")
    found = []
    for path in (separate, merged(separate, tmp_path / "merged.gguf")):
        bare, run = Bare(backend, path), (0, oracle.IDS, 0, 30, 30)
        found.append((bare.run(run).tobytes(), bare.draft(run).tobytes()))
    assert found[0] == found[1]
    assert "blk.6.attn_qkv.weight" in GgufFile(path).tensors


@pytest.mark.parametrize("backend", DEVICES)
def test_flash_next_as_llama_cpp_converted_quantized_split_and_ran_it(backend):
    assert "blk.0.attn_qkv_gate.weight" in GgufFile(oracle.RECORDED_MODEL).tensors
    assert_agree(logits(backend, oracle.RECORDED_MODEL), np.load(oracle.RECORDED_LOGITS), 0.03)


def test_the_recording_is_what_llama_cpp_gives():
    assert_agree(oracle.library_logits(oracle.RECORDED_MODEL), np.load(oracle.RECORDED_LOGITS), 0.03)


@pytest.mark.parametrize("backend", DEVICES)
def test_flash_next_agrees_with_llama_cpp_in_floats_and_in_k_types(backend, tiny_gguf, tmp_path):
    wholes = MERGED.keys() - {"attn_qkv"}  # which llama.cpp loads for this architecture, but cannot run
    exact = merged(tiny_gguf("qwen4exp"), tmp_path / "merged.gguf", wholes)
    assert_agree(logits(backend, exact), oracle.library_logits(exact), 0.002)
    small = oracle.library_quantize(tiny_gguf("qwen4exp"), tmp_path / "small.gguf", "Q4_K_M")
    assert_agree(logits(backend, small), oracle.library_logits(small), 0.08)


@needs_tools
@pytest.mark.parametrize("backend", DEVICES)
def test_qwen35_as_llama_cpp_quantizes_splits_and_runs_it(backend, tiny_gguf, tmp_path):
    model = tiny_gguf("qwen35moe", num_hidden_layers=3)  # each random layer magnifies the rounding
    oracle.run_tool("llama-quantize", model, tmp_path / "small.gguf", "Q4_K_M", 1)
    first = oracle.split(tmp_path / "small.gguf", tmp_path / "split", 30)
    assert {"Q4_K", "Q6_K"} < {tensor.type_name for tensor in GgufFile(first).tensors.values()}
    ids, expected = oracle.tool_logits(first, tmp_path)
    assert_agree(logits(backend, first, ids), expected, 0.08)


@pytest.mark.parametrize("architecture", IN_OLDER_BUILDS)
@pytest.mark.parametrize("backend", DEVICES)
def test_files_that_llama_cpp_converted_quantized_and_ran(backend, architecture):
    recorded = np.load(oracle.RECORDED / f"{architecture}-logits.npz")
    assert len(recorded["ids"]) > 2 * WINDOW
    found = logits(backend, oracle.RECORDED / f"{architecture}.gguf", recorded["ids"].tolist())
    assert_agree(found, recorded["logits"], 0.05)


@pytest.mark.parametrize("architecture", ["glm5-next", "deepseek4"])
@pytest.mark.parametrize("backend", DEVICES)
def test_the_newest_families_as_llama_cpp_converted_quantized_and_ran_them(backend, architecture):
    found = logits(backend, oracle.RECORDED / f"{architecture}.gguf")
    assert_agree(found, np.load(oracle.RECORDED / f"{architecture}-logits.npy"), 0.1)


@pytest.mark.parametrize("architecture", ["glm5-next", "deepseek4"])
@pytest.mark.parametrize("backend", DEVICES)
def test_llama_cpp_runs_a_conversion_of_the_newest_families_alike(backend, architecture, tiny_gguf):
    converted = tiny_gguf(architecture, mtp=architecture != "deepseek4")  # it takes V4's only as a sidecar
    assert_agree(logits(backend, converted), oracle.library_logits(converted), 0.005)


@needs_tools
@pytest.mark.parametrize("architecture", IN_OLDER_BUILDS)
def test_llama_cpp_runs_a_conversion_as_strata_does(architecture, tiny_gguf, tmp_path):
    changes = {"gpt-oss": oracle.ROUNDED_YARN, "deepseek2": {"mtp": False}}  # older builds refuse that layer
    model = tiny_gguf(architecture, **changes.get(architecture, {}))
    ids, expected = oracle.tool_logits(model, tmp_path)
    assert_agree(logits("cpu", model, ids), expected, 0.005)
