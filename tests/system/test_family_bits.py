"""Each newer family keeps its bits across tiers, roles, batches, drafts and the prefix cache."""

import pytest
from running import settings
from tiny_models import LIKE_GLM, NEWER, retype
from topologies import DEVICES, devices, outcome, random_ids

from strata.pipeline import Engine
from strata.workers.messages import Lookups

COMMON = {
    "job__state_hash": True,
    "sampling__ignore_eos": True,
    "sampling__max_tokens": 16,
    "cpu__threads": 1,
}
TWO_TOKENS = {
    "logit_bias": {40: 100, 41: 100},
    "seed": 3,
    "temperature": 4,
}  # so half of the drafts are right
PROMPTS = [random_ids(length, seed=length) for length in (1, 40, 200)]
TYPES = {"gate_exps.w": "MXFP4", r"blk\.1\.ffn_up_exps.w": "Q4_K", "exps.w": "MXFP4"}
ROLES = {
    "deepseek4": ("stage 30%", "primary 30%"),
    "deepseek2": ("stage 30%", "primary 30%"),
    "glm5-next": ("stage 30%", "primary 30%"),
    "glm4moe": ("stage 30%", "primary 30%"),
    "minimax-m2": ("primary 20%", "peer 30%"),
    "gpt-oss": ("primary 20%", "helper 30%"),
    "gemma4": ("stage 30%", "primary 30%"),
}


@pytest.mark.parametrize("architecture", NEWER)
@pytest.mark.parametrize("backend", DEVICES)
def test_placement_and_scheduling_change_no_bit(backend, architecture, tiny_gguf, tmp_path):
    model = retype(tiny_gguf(architecture, "Q8_0"), tmp_path / "model.gguf", TYPES)
    continued = [[*prompt, 7] for prompt in PROMPTS[1:]]
    common = COMMON | {"model__kv": "int8" if architecture in ("gpt-oss", "minimax-m2") else "f16"}
    plain = settings(model, devices(backend, "primary 100%"), speculation__drafter="none", **common)
    with Engine(overrides=plain) as engine:
        expected = [engine.generate(prompt, **TWO_TOKENS) for prompt in continued + PROMPTS]

    drafter = "mtp" if architecture in (*LIKE_GLM, "glm5-next", "deepseek4") else "suffix"
    changes = {"prefill__chunk": 37, "speculation__drafter": drafter, "speculation__min_p": 0}
    topology = devices(backend, *ROLES[architecture]) | {"planner.pcie_share": 0.4}
    if architecture in ("gpt-oss", "glm5-next", "deepseek4", "deepseek2"):
        topology["memory.experts"] = "50%"  # the rest are read from disk
    with Engine(overrides=settings(model, topology, **common, **changes)) as engine:
        futures = [engine.submit(prompt, **TWO_TOKENS) for prompt in PROMPTS]
        batched = [future.result() for future in futures]
        cached = [engine.generate(prompt, **TWO_TOKENS) for prompt in continued]
        drafts = engine.statistics().drafts
    assert list(map(outcome, cached + batched)) == list(map(outcome, expected))
    assert cached[-1].usage.cached_tokens and drafts.offered
    lookups = sum((result.lookups for result in batched), Lookups())
    assert lookups.primary and lookups.pcie and lookups.cpu
