"""Where the engine-level tests run, and the models and prompts that they share."""

import numpy as np
import pytest
from tiny_models import VOCABULARY, retype

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Experts of two sizes, as in a Q4_K_M file.
MIXED_TYPES = {
    "gate_inp": "F32",
    r"blk\.1\.ffn_down|attn_v": "Q6_K",
    "token_embd|^output": "Q8_0",
    "": "Q4_K",
}


def on_device(backend, cache="25%"):
    return {"device.0.backend": backend, "device.0.expert_cache": cache, "cpu.threads": 2}


def mixed_model(tiny_gguf, folder, architecture="qwen3moe"):
    return retype(tiny_gguf(architecture), folder / f"{architecture}-mixed.gguf", MIXED_TYPES)


def random_ids(count, seed):
    return np.random.default_rng(seed).integers(3, VOCABULARY - 5, count).tolist()


def outcome(result):
    return result.tokens, result.state_hash
