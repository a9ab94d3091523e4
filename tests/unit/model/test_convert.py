import errno
import json
import os
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from llama_cpp_oracle import IDS, library_logits
from tiny_models import (
    ARCHITECTURES,
    FEW_EXPERTS,
    HYBRIDS,
    reference_logits,
    reference_model,
    retype,
)

from strata.model.convert.blueprint import read_config
from strata.model.convert.converter import FORMAT_VERSION, FORMAT_VERSION_KEY, convert, converted_sizes
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import InputError


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3moe", **FEW_EXPERTS), tmp_path / "checkpoint")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "model.gguf"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights(path):
    file = GgufFile(path)
    return {
        name: gguf.dequantize(file.read(t), gguf.GGMLQuantizationType[t.type_name]).reshape(t.shape)
        for name, t in file.tensors.items()
    }


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [*((name, {}) for name in (*ARCHITECTURES, *HYBRIDS)), ("qwen3moe", {"head_dim": 32})],
)
def test_llama_cpp_runs_the_conversion_as_transformers_runs_the_checkpoint(
    checkpoint, tiny_gguf, architecture, overrides
):
    expected = reference_logits(checkpoint(architecture, **overrides), IDS)
    assert expected.std() > 1
    np.testing.assert_allclose(library_logits(tiny_gguf(architecture, **overrides)), expected, atol=2e-3)


def test_llama_cpp_runs_random_k_blocks(tiny_gguf, target):
    retype(tiny_gguf("qwen3moe"), target, {"down_exps": "Q6_K", "exps": "Q4_K", "attn": "Q5_K"})
    assert {t.type_name for t in GgufFile(target).tensors.values()} == {"F32", "Q4_K", "Q5_K", "Q6_K"}
    assert 1 < library_logits(target).std() < 4


@pytest.mark.parametrize(("quant", "error"), [("F16", 3e-4), ("BF16", 3e-3), ("Q8_0", 0.01), ("Q4_0", 0.1)])
def test_each_type_is_near_the_original(checkpoint, tiny_gguf, quant, error):
    file, exact = GgufFile(tiny_gguf("granitemoe", quant)), weights(tiny_gguf("granitemoe"))
    for name, values in weights(file.paths[0]).items():
        assert file.tensors[name].type_name == ("F32" if "norm" in name or "gate_inp" in name else quant)
        assert np.linalg.norm(values - exact[name]) <= error * np.linalg.norm(exact[name])
    config = read_config(checkpoint("granitemoe") / "config.json", "tiny")
    assert sum(converted_sizes(config, quant).values()) == sum(
        tensor.nbytes for tensor in file.tensors.values()
    )
    assert file.metadata[FORMAT_VERSION_KEY] == FORMAT_VERSION


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "quant"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_sharded_half_precision_checkpoints_with_the_other_expert_names(
    checkpoint, tiny_gguf, tmp_path, target, architecture, dtype, quant
):
    import torch

    folder = shutil.copytree(checkpoint(architecture), tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    model = reference_model(checkpoint(architecture)).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="5MB", save_original_format=False)
    assert "experts.gate_up_proj" in (folder / "model.safetensors.index.json").read_text()
    convert(folder, target, "F32")
    expected = weights(tiny_gguf(architecture, quant))
    for name, values in weights(target).items():
        if "norm" not in name and "gate_inp" not in name:
            np.testing.assert_array_equal(values, expected[name])


def test_progress_ends_at_the_total(folder, target):
    calls = []
    convert(folder, target, "q8_0", lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in GgufFile(target).tensors.values())
    assert calls == sorted(calls)
    assert calls[-1] == ("Converting to Q8_0", total, total)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "architecture 'llama'; supported are .*granitemoe"),
        ({"rope_scaling": {"type": "yarn"}}, "rope scaling"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope scaling"),
        ({"attention_bias": True}, "attention biases"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized weights already"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"mlp_only_layers": [0]}, "layers without experts"),
        ({"hidden_size": "wide"}, "bad config.json.*hidden_size"),
        ({"hidden_size": 48}, "the hidden size is 48, not a multiple of 32"),
        ({"hidden_size": 128}, r"has the shape \(300, 256\), but config.json implies \(300, 128\)"),
        ({"num_attention_heads": 2**30, "num_key_value_heads": 2**30}, "more than 33,554,432 rows"),
        ({"num_hidden_layers": 2**30}, "bad config.json.*num_hidden_layers"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3."),
        ({"num_hidden_layers": 2}, "does not use, such as model.layers.2."),
    ],
)
def test_what_would_convert_wrongly_is_refused_before_writing(folder, target, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        convert(folder, target)
    assert not target.parent.exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda path: os.truncate(path, 100_000), "truncated: it has 100,000 bytes"),
        ("model.safetensors", lambda path: path.write_text("<html></html>"), "not a safetensors file"),
        ("model.safetensors", lambda path: path.write_text("version https://git-lfs"), "LFS pointer"),
        (
            "model.safetensors",
            lambda path: path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1)),
            "as I32; only checkpoints in",
        ),
        ("config.json", lambda path: path.write_text("{oops"), "not valid JSON"),
        ("tokenizer.json", lambda path: path.unlink(), "tokenizer.json does not exist"),
        ("tokenizer.json", lambda path: edit_json(path, pre_tokenizer=None), "supported pre-tokenizer"),
    ],
)
def test_damaged_checkpoints_are_named(folder, target, name, damage, message):
    damage(folder / name)
    with pytest.raises(InputError, match=message):
        convert(folder, target)


def test_a_small_disk_is_refused_at_once(folder, target, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="its disk has 1,000 free"):
        convert(folder, target, progress=lambda *_: pytest.fail("the work began"))
    assert list(target.parent.iterdir()) == []


def test_a_failure_on_the_way_leaves_the_old_file_and_nothing_else(folder, target):
    def fill_the_disk(task, done, total):
        if done > total / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    target.parent.mkdir()
    target.write_text("old")
    with pytest.raises(InputError, match="No space left"):
        convert(folder, target, progress=fill_the_disk)
    assert [path.read_text() for path in target.parent.iterdir()] == ["old"]


def test_what_a_killed_conversion_left_is_replaced(folder, target, tiny_gguf):
    target.parent.mkdir()
    target.with_name("model.gguf.partial").write_bytes(b"left behind")
    convert(folder, target, "F32")
    assert list(target.parent.iterdir()) == [target]
    np.testing.assert_equal(weights(target), weights(tiny_gguf("qwen3moe", **FEW_EXPERTS)))
