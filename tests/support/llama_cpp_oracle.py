"""Runs llama.cpp's tools and models. As a script, it renews `recorded/`:

    python tests/support/llama_cpp_oracle.py LLAMA_CPP_SOURCE ARCHITECTURE

That folder holds tiny models that llama.cpp converted and quantized, and llama.cpp's logits for them. No
package holds its converter, so the tests cannot make them anew. Renewing qwen4exp, glm5-next or deepseek4
needs llama-cpp-python, since conda-forge's build lacks those architectures.
"""

import ctypes
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from deepseek4_checkpoint import as_published, mtp_logits
from safetensors.numpy import load_file, save_file
from tiny_models import END_OF_TEXT, VOCABULARY, reference_model, tiny_checkpoint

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
_SMALLEST_NEWER = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
}
# llama.cpp always rounds the ends of YaRN's ramp to whole pairs. gpt-oss and transformers do not.
ROUNDED_YARN = {"yarn": 128.0}
_OWN_SIZES = {
    "glm4moe": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "minimax-m2": {"num_local_experts": 6, "scoring_func": "sigmoid"},
    "gpt-oss": {"num_local_experts": 6, **ROUNDED_YARN},
    "gemma4": {"num_experts": 6, "global_head_dim": 128, "vocab_size": 299},  # the converter cuts the rest
    "glm5-next": {
        **{
            "n_routed_experts": 6,
            "num_key_value_heads": 2,
            "linear_num_heads": 2,
            "q_lora_rank": 32,
            "kv_lora_rank": 64,
            "v_head_dim": 32,
            "qk_nope_head_dim": 32,
        },
        # What the converter needs of a published config.
        **{"first_k_dense_replace": 1, "mla_use_nope": True, "num_nextn_predict_layers": 1},
        "linear_attn_config": {
            "num_heads": 2,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
    },
    "deepseek4": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "index_topk": 5,
        "n_routed_experts": 6,
        "q_lora_rank": 32,
        "o_lora_rank": 32,  # llama.cpp crashes on indexer heads below 64, and on other heads of their size
    },
    "deepseek2": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "mtp": False,
        "num_key_value_heads": 2,
        "scoring_func": "sigmoid",
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "v_head_dim": 32,
    },
}
PROMPT = "Pack my box with five dozen liquor jugs, quickly; then wave, and zip off!!!"  # far past the window


def tool_logits(model, scratch):
    """The prompt's ids, and their logits."""
    run_tool("llama-results", "-m", model, "-p", PROMPT, "-o", scratch / "out.gguf", "-t", 1, "-c", 256)
    results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(scratch / "out.gguf").tensors}
    return results["tokens"].tolist(), results["logits"].reshape(len(results["tokens"]), -1)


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


def _subclasses(base):
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]


def _convert(source_tree, folder, target, outtype="f32", *options):
    sys.path[:0] = [str(source_tree), str(source_tree / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # the released package lacks qwen4exp
    from conversion import load_all_models
    from conversion.base import ModelBase, TextModel

    load_all_models()

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"  # it knows tokenizers by a hash
    for model in _subclasses(TextModel):
        model.set_vocab = TextModel._set_vocab_gpt2  # every tiny model has Qwen's kind of tokenizer
    # It knows sparse layers only by the published config's word, which transformers would replace.
    config = (folder / "config.json").read_text().replace("indexed_attention", "full_attention")
    ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads(config))
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--outtype", outtype, *options]
    runpy.run_path(str(source_tree / "convert_hf_to_gguf.py"), run_name="__main__")


def _unstack_experts(path):
    """The tiny MTP layer is saved with stacked experts, and GLM's converter takes only separate ones."""
    tensors = load_file(path)
    for prefix in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith("gate_up_proj")]:
        gates, ups = np.split(tensors.pop(f"{prefix}gate_up_proj"), 2, axis=1)
        for part, stacked in (("gate", gates), ("up", ups), ("down", tensors.pop(f"{prefix}down_proj"))):
            tensors |= {f"{prefix}{n}.{part}_proj.weight": each.copy() for n, each in enumerate(stacked)}
    save_file(tensors, path)


def _record(source_tree, architecture, scratch):
    whole, small = scratch / "whole.gguf", scratch / "small.gguf"
    sizes = _SMALLEST if architecture == "qwen4exp" else _SMALLEST_NEWER | _OWN_SIZES[architecture]
    folder = tiny_checkpoint(scratch / "tiny", architecture, **sizes)
    if architecture == "glm4moe":
        _unstack_experts(folder / "model.safetensors")
    if architecture == "deepseek4":  # the converter takes only FP4 experts
        floats = {
            name: each.astype(np.float32)
            for name, each in as_published(folder, scratch / "published").items()
        }
        save_file(
            load_file(folder / "model.safetensors") | floats, folder / "model.safetensors", {"format": "pt"}
        )
        drafted = mtp_logits(reference_model(folder), folder, IDS)
        np.save(RECORDED / "mtp-deepseek4-logits.npy", drafted.astype(np.float16))
        if not os.fork():  # the converter keeps its options in classes
            _convert(source_tree, scratch / "published", RECORDED / "mtp-deepseek4.gguf", "q8_0", "--mtp")
            os._exit(0)
        os.wait()
        folder = scratch / "published"
    if architecture in ("glm5-next", "deepseek4"):
        _convert(source_tree, folder, model := RECORDED / f"{architecture}.gguf", "q8_0")
        np.save(RECORDED / f"{architecture}-logits.npy", library_logits(model).astype(np.float16))
        return
    _convert(source_tree, folder, whole)
    if architecture == "qwen4exp":
        first = split(library_quantize(whole, small, "Q5_K_M"), RECORDED / "qwen4exp", 60)
        assert first == RECORDED_MODEL
        np.save(RECORDED_LOGITS, library_logits(first).astype(np.float16))
        return
    run_tool("llama-quantize", whole, model := RECORDED / f"{architecture}.gguf", "Q5_K_M", 1)
    ids, logits = tool_logits(model, scratch)
    np.savez(RECORDED / f"{architecture}-logits.npz", ids=ids, logits=logits.astype(np.float16))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _record(Path(sys.argv[1]), sys.argv[2], Path(temporary))
