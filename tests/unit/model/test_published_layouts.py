"""Files and checkpoints as they are really published give the logits of the plain ones, or a refusal."""

import json
import shutil

import gguf
import numpy as np
import pytest
from bare import Bare
from oracle import row_errors
from tiny_models import retype, rewrite
from topologies import DEVICES, random_ids

from strata.model.check import check_model
from strata.model.convert.converter import convert, convert_mtp
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.shm.errors import InputError

IDS = random_ids(41, seed=0)


def logits(path, backend="cpu"):
    return Bare(backend, path, mtp=False).read(0, IDS, [0, 1, 4, 40])


def floats(name, values):
    values = np.asarray(values, np.float32)
    return PendingTensor(name, values.shape, "F32", lambda: [values])


def values_of(tensor):
    (data,) = tensor.pieces()
    rows = data.reshape(int(np.prod(tensor.shape[:-1])), -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.type_name]).reshape(tensor.shape)


@pytest.mark.parametrize("backend", DEVICES)
def test_nvfp4_with_its_scales_and_an_up_matrix_of_another_type(backend, tiny_gguf, tmp_path):
    types = {"up_exps": "Q5_K", "exps|attn_[qv]|^output": "NVFP4"}
    source = retype(tiny_gguf("qwen3moe"), tmp_path / "retyped.gguf", types)
    generator = np.random.default_rng(0)
    scales = {
        name: generator.uniform(0.5, 1.5, tensor.shape[0] if "exps" in name else 1)
        for name, tensor in GgufFile(source).tensors.items()
        if tensor.type_name == "NVFP4"
    }
    extras = [
        floats(name.replace("weight", part), each)
        for name, each in scales.items()
        for part in ("scale", "input_scale")
    ]
    scaled = rewrite(source, tmp_path / "scaled.gguf", added=extras)

    def multiplied(tensor):
        return floats(tensor.name, (values_of(tensor).T * scales.get(tensor.name, 1)).T)

    expected = logits(rewrite(source, tmp_path / "plain.gguf", change_tensor=multiplied), backend)
    assert np.median(row_errors(logits(scaled, backend), expected)) < 0.04
    assert np.median(row_errors(logits(source, backend), expected)) > 0.2


def test_a_quantized_router_is_widened(tiny_gguf, tmp_path):
    small = retype(tiny_gguf("qwen3moe", "Q4_0"), tmp_path / "small.gguf", {"gate_inp": "Q4_K"})

    def widened(tensor):
        return floats(tensor.name, values_of(tensor)) if "gate_inp" in tensor.name else tensor

    assert logits(small).tobytes() == logits(rewrite(small, tmp_path / "wide.gguf", None, widened)).tobytes()


def test_ollamas_layout_of_qwen35(tiny_gguf, tmp_path):
    plain = tiny_gguf("qwen35moe", mtp=False)
    metadata = {
        "qwen35moe.attention.head_count_kv": [0, 0, 2, 0, 0, 2],
        "qwen35moe.attention.recurrent_layers": None,
        "qwen35moe.rope.dimension_sections": [3, 3, 2],
        "qwen35moe.ssm.v_head_reordered": True,
        "qwen35moe.vision.block_count": 1,
    }
    others = [floats(name, np.ones(32)) for name in ("v.blk.0.ln1.weight", "mm.0.bias", "mtp.norm.weight")]

    def renamed(tensor):
        return PendingTensor(tensor.name.removesuffix(".bias"), tensor.shape, tensor.type_name, tensor.pieces)

    assert (
        logits(rewrite(plain, tmp_path / "blob", metadata, renamed, others)).tobytes()
        == logits(plain).tobytes()
    )


def test_glm5s_early_name_also_beside_a_sidecar_with_the_later_one(tiny_gguf, tmp_path):
    plain = tiny_gguf("glm5-next")
    own = {key: value for key, value in GgufFile(plain).metadata.items() if key.startswith("glm5-next.")}
    renamed = {key.replace("-", "", 1): value for key, value in own.items()}
    metadata = dict.fromkeys(own) | renamed | {"general.architecture": "glm5next"}
    early, found = rewrite(plain, tmp_path / "early.gguf", metadata), set()
    for files in ((plain,), (early,), (early, plain)):
        bare, run = Bare("cpu", *files), (0, IDS, 0, 10, 10)
        found.add((bare.run(run).tobytes(), bare.draft(run).tobytes()))
    assert len(found) == 1


def test_an_mtp_layer_without_its_own_final_norm_takes_the_models(tiny_gguf, tmp_path):
    source, own = tiny_gguf("qwen35moe"), "blk.6.nextn.shared_head_norm.weight"
    file = GgufFile(source)
    without = rewrite(source, tmp_path / "without.gguf", change_tensor=lambda t: None if t.name == own else t)
    copy = floats(own, file.read(file.tensors["output_norm.weight"]).view(np.float32))
    drafted = []
    for path in (without, rewrite(without, tmp_path / "copied.gguf", added=[copy]), source):
        bare, run = Bare("cpu", path), (0, IDS, 0, 10, 10)
        bare.run(run)
        drafted.append(bare.draft(run).tobytes())
    assert drafted[0] == drafted[1] != drafted[2]


def test_glms_mtp_layer_converts_alone_and_without_its_copies_of_the_embedding(
    checkpoint, tiny_gguf, tmp_path
):
    def with_copies(tensors):
        names = ("model.layers.3.embed_tokens.weight", "model.layers.3.shared_head.head.weight")
        return tensors | {name: tensors["lm_head.weight"].clone() for name in names}

    convert_mtp(edited(checkpoint("glm4moe"), tmp_path / "glm", with_copies), tmp_path / "mtp.gguf", "F32")
    whole, joined = GgufFile(tiny_gguf("glm4moe")), GgufFile(tiny_gguf("glm4moe"), mtp=tmp_path / "mtp.gguf")
    assert joined.tensors["blk.3.exp_probs_b.bias"].path.name == "mtp.gguf"
    assert contents(joined) == contents(whole)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.sliding_window", 128, "sets attention.sliding_window"),
        ("attn_logit_softcapping", 50.0, "sets attn_logit_softcapping"),
        ("swiglu_clamp_exp", [0.0, 10.0, 0.0], "sets swiglu_clamp_exp"),
        ("leading_dense_block_count", 1, "sets leading_dense_block_count"),
        ("rope.scaling.factor", 2.0, r"RoPE scaling \(linear, by 2\)"),
        ("rope.scaling.type", "longrope", "RoPE scaling"),
        ("expert_gating_func", 9, "unsupported expert_gating_func"),
        ("expert_weights_norm", False, "not normalized"),
        ("attention.value_length", 32, "its values 32"),
        ("rope.section_order", "zyxt", "sets rope.section_order"),
        ("prism.hadamard.version", 1, "Hadamard"),
    ],
)
def test_a_key_that_would_change_the_maths_is_not_ignored(tiny_gguf, tmp_path, key, value, message):
    name = key if key.startswith("prism.") else f"qwen3moe.{key}"
    path = rewrite(tiny_gguf("qwen3moe", "Q4_0"), tmp_path / "model.gguf", {name: value})
    with pytest.raises(InputError, match=message):
        check_model(GgufFile(path))


def edited(original, folder, change_tensors, **fields):
    from safetensors.torch import load_file, save_file

    shutil.copytree(original, folder)
    save_file(change_tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def contents(file):
    return {
        name: values_of(PendingTensor(name, t.shape, t.type_name, lambda t=t: [file.read(t)])).tolist()
        for name, t in file.tensors.items()
        if name.startswith(("blk.1.", "blk.3."))
    }


def assert_convert_alike(original, tmp_path, quantize, quantization):
    """`quantize(name, tensor)` gives None, or the tensors that replace it and what they dequantize to."""
    plain = {}

    def quantized(tensors):
        stored = {}
        for name, tensor in tensors.items():
            replacements, plain[name] = quantize(name, tensor) or ({name: tensor}, tensor)
            stored |= replacements
        return stored

    convert(
        edited(original, tmp_path / "small", quantized, quantization_config=quantization),
        tmp_path / "a.gguf",
        "F32",
    )
    convert(edited(original, tmp_path / "plain", lambda _: plain), tmp_path / "b.gguf", "F32")
    assert contents(GgufFile(tmp_path / "a.gguf")) == contents(GgufFile(tmp_path / "b.gguf"))
    return GgufFile(tmp_path / "a.gguf")


def test_mxfp4_experts_are_copied_as_transformers_reads_them(checkpoint, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(name, tensor):
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks, scales = (
                torch.randint(*each, dtype=torch.uint8) for each in ((256, (*shape, 16)), (118, 124, shape))
            )
            plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu().contiguous()
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, plain

    torch.manual_seed(0)
    file = assert_convert_alike(checkpoint("gpt-oss"), tmp_path, quantize, {"quant_method": "mxfp4"})
    assert file.tensors["blk.0.ffn_up_exps.weight"].type_name == "MXFP4"


def test_fp8_blocks_are_read_as_torch_reads_them(checkpoint, tmp_path):
    import torch

    def quantize(name, tensor):
        if "proj" in name or ".experts." in name:
            codes, (rows, columns) = (50 * tensor).to(torch.float8_e4m3fn), tensor.shape
            scales = torch.rand(-(-rows // 64), -(-columns // 128))
            spread = scales.repeat_interleave(64, 0).repeat_interleave(128, 1)[:rows, :columns]
            return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread

    torch.manual_seed(0)
    quantization = {"quant_method": "fp8", "weight_block_size": [64, 128]}
    assert_convert_alike(checkpoint("minimax-m2"), tmp_path, quantize, quantization)


def test_gemmas_published_config_converts_as_the_saved_one(checkpoint, tiny_gguf, tmp_path):
    def nested(tensors):
        renamed = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
        return renamed | {"model.vision_tower.std_scale": tensors["model.norm.weight"].clone()}

    folder = edited(checkpoint("gemma4"), tmp_path / "published", nested)
    text = json.loads((folder / "config.json").read_text())
    text |= {"per_layer_config": None, "global_head_dim": 512, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    convert(folder, tmp_path / "model.gguf", "F32")
    assert logits(tmp_path / "model.gguf").tobytes() == logits(tiny_gguf("gemma4")).tobytes()
