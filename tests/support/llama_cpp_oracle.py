"""Runs llama.cpp's tools and models. As a script, it renews `recorded/`:

    python tests/support/llama_cpp_oracle.py LLAMA_CPP_SOURCE

That folder holds a tiny qwen4exp model that llama.cpp converted, quantized and split, and llama.cpp's logits
for it. They stand in where llama-cpp-python is missing, since conda-forge's build lacks the architecture.
"""

import ctypes
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tiny_models import END_OF_TEXT, VOCABULARY, tiny_checkpoint

RECORDED = Path(__file__).parents[1] / "recorded"
RECORDED_MODEL, RECORDED_LOGITS = RECORDED / "qwen4exp-00001-of-00003.gguf", RECORDED / "qwen4exp-logits.npy"
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 48).tolist()
IDS[9] = END_OF_TEXT  # which restarts the n-grams

_SMALLEST = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_value_heads": 4,
    "num_experts": 6,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "heads_per_ngram": 1,
}


def library_logits(path):
    llama_cpp = pytest.importorskip("llama_cpp")
    f32 = llama_cpp.GGML_TYPE_F32
    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = llama_cpp.Llama(
        str(path), n_ctx=64, logits_all=True, type_k=f32, type_v=f32, verbose=False, **threads
    )
    model.eval(IDS)
    return model.scores[: len(IDS)]


def library_quantize(source, target, file_type):
    llama_cpp = pytest.importorskip("llama_cpp")
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), 1
    assert (
        llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters))
        == 0
    )
    return target


def run_tool(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=100
    )
    assert done.returncode == 0, done.stderr[-2000:]


def split(source, stem, tensors):
    """Returns the first shard, which has no tensors."""
    run_tool("llama-gguf-split", "--split-max-tensors", tensors, "--no-tensor-first-split", source, stem)
    return next(stem.parent.glob(f"{stem.name}-00001-of-*.gguf"))


def _convert(source_tree, folder, target):
    sys.path[:0] = [str(source_tree), str(source_tree / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # the released package lacks qwen4exp
    from conversion.base import ModelBase, TextModel

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"  # it knows tokenizers by a hash
    # It knows sparse layers only by the published config's word, which transformers would replace.
    config = (folder / "config.json").read_text().replace("indexed_attention", "full_attention")
    ModelBase.load_hparams = staticmethod(lambda *_: json.loads(config))
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--outtype", "f32"]
    runpy.run_path(str(source_tree / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole, small = Path(scratch, "whole.gguf"), Path(scratch, "small.gguf")
        _convert(Path(sys.argv[1]), tiny_checkpoint(Path(scratch, "tiny"), "qwen4exp", **_SMALLEST), whole)
        first = split(library_quantize(whole, small, "Q5_K_M"), RECORDED / "qwen4exp", 60)
        assert first == RECORDED_MODEL
        np.save(RECORDED_LOGITS, library_logits(first).astype(np.float16))
