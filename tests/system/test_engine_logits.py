"""The engine's logits and answers are those of a bare back end, which other tests compare with oracles."""

import numpy as np
import pytest
from bare import Bare
from running import CPU_ALONE, settings
from topologies import DEVICES, on_device, random_ids

from strata.pipeline import Engine


@pytest.mark.parametrize(("architecture", "kv"), [("granitemoe", "int8"), ("qwen4exp", "f16")])
@pytest.mark.parametrize("backend", DEVICES)
def test_the_engine_gives_the_back_ends_logits_and_answers_by_them(backend, architecture, kv, tiny_gguf):
    model, ids = tiny_gguf(architecture), random_ids(100, seed=0)
    topology = CPU_ALONE if backend == "cpu" else on_device(backend)
    with Engine(overrides=settings(model, topology, model__kv=kv)) as engine:
        ids += engine.generate(ids, max_tokens=20, ignore_eos=True, temperature=0).tokens
        logits = engine.logits(ids)
    assert ids[100:] == logits[99:-1].argmax(axis=1).tolist()
    np.testing.assert_array_equal(
        logits, Bare(backend, model, int8_kv=kv == "int8").read(0, ids, [0, 60, 120])
    )
