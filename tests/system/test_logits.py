"""Logits against transformers, on tiny random models."""

import gguf
import numpy as np
import pytest
from running import CPU_ALONE, settings
from tiny_models import ARCHITECTURES, HYBRIDS, reference_logits, retype, rewrite
from topologies import DEVICES, on_device, random_ids

from strata.model.gguf.writer import PendingTensor
from strata.pipeline import Engine

IDS = random_ids(200, seed=0)
ODD_SHAPES = {  # nothing is a multiple of a span, of a tile or of a warp that need not be
    "hidden_size": 96,
    "head_dim": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 160,
    "num_experts": 37,
    "num_experts_per_tok": 10,
}


def topology(backend):
    return CPU_ALONE if backend == "cpu" else on_device(backend)


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    ("architecture", "shapes"),
    [*((name, {}) for name in (*ARCHITECTURES, *HYBRIDS)), ("qwen3moe", ODD_SHAPES)],
)
@pytest.mark.parametrize("backend", DEVICES)
def test_logits_agree_with_transformers(backend, architecture, shapes, checkpoint, tiny_gguf):
    folder = checkpoint(architecture, **shapes)
    with Engine(overrides=settings(tiny_gguf(architecture, **shapes), topology(backend))) as engine:
        logits = engine.logits(IDS)
        answer = engine.generate(IDS[:150], max_tokens=20, ignore_eos=True).tokens
        after_answer = engine.logits(IDS[:150] + answer)
    # K and V are fp16, and now and then that swaps two experts that are nearly tied.
    errors = row_errors(logits, reference_logits(folder, IDS))
    assert np.median(errors) < 2e-3
    assert np.quantile(errors, 0.9) < 1e-2
    assert answer == after_answer[149:-1].argmax(axis=1).tolist()


def dequantized(tensor):
    (data,) = tensor.pieces()
    rows = data.reshape(int(np.prod(tensor.shape[:-1])), -1)
    values = gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.type_name]).astype(np.float32)
    return PendingTensor(tensor.name, tensor.shape, "F32", lambda: [values])


@pytest.mark.parametrize("embedding", ["Q4_K", "Q6_K", "Q4_0", "BF16"])
@pytest.mark.parametrize("backend", DEVICES)
def test_every_type_in_the_trunk_agrees_with_its_dequantized_copy(backend, embedding, tiny_gguf, tmp_path):
    types = {"gate_inp": "F16", "embd": embedding, "attn_q": "Q5_K", "attn_k": "Q4_0", "attn_v": "F16"}
    types |= {"attn_output": "Q6_K", "down": "BF16", "exps": "Q4_K", "": "Q8_0"}
    mixed = retype(tiny_gguf("qwen3moe"), tmp_path / "mixed.gguf", types)
    plain = rewrite(mixed, tmp_path / "plain.gguf", change_tensor=dequantized)
    with Engine(overrides=settings(mixed, topology(backend))) as engine:
        found = engine.logits(IDS[:80])
    with Engine(overrides=settings(plain)) as engine:
        assert np.median(row_errors(found, engine.logits(IDS[:80]))) < 0.05


@pytest.mark.parametrize("backend", DEVICES)
def test_int8_kv_stays_close_and_takes_half_the_memory(backend, checkpoint, tiny_gguf):
    model, held = tiny_gguf("qwen3moe", **ODD_SHAPES), {}
    for kv in ("f16", "int8"):
        with Engine(overrides=settings(model, topology(backend), model__kv=kv, job__slots=1)) as engine:
            held[kv] = engine.statistics().device_bytes
            if kv == "int8":
                logits = engine.logits(IDS)
                answer = engine.generate(IDS[:150], max_tokens=8, ignore_eos=True).tokens
                assert answer == engine.logits(IDS[:150] + answer)[149:-1].argmax(axis=1).tolist()
    assert (
        2e-3
        < np.median(row_errors(logits, reference_logits(checkpoint("qwen3moe", **ODD_SHAPES), IDS)))
        < 0.02
    )
    numbers = 5 * 64 * 3 * 2 * 2 * 96  # pages, cells, layers, K and V, KV heads, head dimension
    assert held["f16"] - held["int8"] == numbers * (16 - 8.5) / 8
