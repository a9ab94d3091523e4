"""Where the engine-level tests run, and the models and prompts that they share."""

import json
import os
from pathlib import Path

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


def devices(backend, *roles):
    """A role is such as "helper 20%", with its cache. CUDA devices share the first card."""
    pairs = map(str.split, roles)
    return {
        "device": [
            {"backend": backend, "index": 0, "role": role, "expert_cache": cache} for role, cache in pairs
        ]
    }


def customize_workers(monkeypatch, folder, code):
    """The workers of engines that start from now on run this code first."""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])]))


def mixed_model(tiny_gguf, folder, architecture="qwen3moe"):
    return retype(tiny_gguf(architecture), folder / f"{architecture}-mixed.gguf", MIXED_TYPES)


def random_ids(count, seed):
    return np.random.default_rng(seed).integers(3, VOCABULARY - 5, count).tolist()


def outcome(result):
    return result.tokens, result.state_hash


def scripted_drafts(monkeypatch, folder, prompts):
    """Engines that start from now on draft what the returned function is given, in place of suffixes."""
    hook = Path(__file__).with_name("scripted_drafter")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(hook), *filter(None, [os.getenv("PYTHONPATH")])]))
    monkeypatch.setenv("DRAFT_SCRIPT", str(folder / "script.json"))

    def write(results, wrong_every=None):
        def drafts(tokens):
            return [t ^ 1 if wrong_every and i % wrong_every == 0 else t for i, t in enumerate(tokens)]

        pairs = [(prompt, drafts(result.tokens)) for prompt, result in zip(prompts, results, strict=True)]
        (folder / "script.json").write_text(json.dumps(pairs))

    return write
