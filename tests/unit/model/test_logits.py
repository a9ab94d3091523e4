"""Logits against transformers, on tiny random models."""

import gguf
import numpy as np
import pytest
from backends import BACKENDS
from bare import Bare
from oracle import row_errors
from tiny_models import ARCHITECTURES, HYBRIDS, NEWER, assert_rows_agree, reference_logits, retype, rewrite
from topologies import DEVICES, random_ids

from strata.model.gguf.writer import PendingTensor

IDS = random_ids(200, seed=0)
CUTS = [0, 60, 61, 63, 71, 135, 136, 200]  # batches for each sort of matrix kernel
ODD_SHAPES = {  # nothing is a multiple of a span, of a tile or of a warp that need not be
    "hidden_size": 96,
    "head_dim": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 160,
    "num_experts": 37,
    "num_experts_per_tok": 10,
}
YARN = {"yarn": 4.0, "max_position_embeddings": 256}
PLAIN_GLM = {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "mtp": False}


def errors_of(backend, path, folder, **limits):
    bare = Bare(backend, path, mtp=False, **limits)
    found = bare.read(0, IDS, CUTS)
    return row_errors(found, reference_logits(folder, IDS, bare.routed))


@pytest.mark.parametrize(
    ("architecture", "shapes"),
    [
        *((name, {}) for name in (*ARCHITECTURES, *HYBRIDS, *NEWER)),
        ("glm4moe", PLAIN_GLM),
        ("glm-4.7-flash", {}),
        ("qwen3moe", YARN | ODD_SHAPES),
        ("qwen3moe", ODD_SHAPES),
    ],
)
@pytest.mark.parametrize("backend", DEVICES)
def test_every_row_agrees_with_transformers(backend, architecture, shapes, checkpoint, tiny_gguf):
    errors = errors_of(backend, tiny_gguf(architecture, **shapes), checkpoint(architecture, **shapes))
    assert_rows_agree(errors, architecture)


@pytest.mark.parametrize("backend", DEVICES)
def test_int8_kv_stays_close_and_takes_half_the_memory(backend, checkpoint, tiny_gguf):
    model = tiny_gguf("qwen3moe", **ODD_SHAPES)
    errors = errors_of(backend, model, checkpoint("qwen3moe", **ODD_SHAPES), int8_kv=True)
    assert 2e-3 < np.median(errors) < 0.02
    assert errors.max() < 0.05
    f16, int8 = (Bare(backend, model, int8_kv=kv).backend.program.page_bytes for kv in (False, True))
    assert int8 / f16 == 8.5 / 16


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
    found, expected = (Bare(backend, path).read(0, IDS, CUTS[:5]) for path in (mixed, plain))
    assert np.median(row_errors(found, expected)) < 0.05


@pytest.mark.parametrize("architecture", NEWER)
@pytest.mark.parametrize("name", BACKENDS)
def test_neither_the_batch_nor_the_instruction_set_changes_a_bit(name, architecture, tiny_gguf):
    path = tiny_gguf(architecture, "Q8_0")
    whole = Bare(name if name == "cuda" else "cpu", path, mtp=False)
    cut = Bare(name, path, mtp=False, resident_pages=1 if name == "cuda" else None)  # sparse KV lies in RAM
    assert whole.read(0, IDS, [0, 64, 100]).tobytes() == cut.read(1, IDS, [0, 1, 3, 7, 20, 70, 100]).tobytes()
    assert whole.hash(0, 100) == cut.hash(1, 100)
