"""The hybrid architectures on a bare back end: runs of any length, drafts, the MTP layer, and KV in RAM."""

import functools

import numpy as np
import pytest
from backends import BACKENDS
from bare import PAGES, Bare
from oracle import row_errors
from tiny_models import HYBRIDS, assert_rows_agree, reference_logits, reference_mtp_logits, retype
from topologies import DEVICES, random_ids

from strata.kernels.graph.program import Pass

IDS, OTHER = random_ids(90, seed=0), random_ids(90, seed=1)


@pytest.fixture(scope="module")
def mixed(tiny_gguf, tmp_path_factory):
    """A model with the kinds of types that the published files have."""
    types = {"conv1d": "F16", "gate_inp|hc_|indexer|ssm_alpha|ssm_beta": "BF16", "exps": "Q2_0", "": "Q8_0"}
    return functools.cache(
        lambda name: retype(tiny_gguf(name), tmp_path_factory.mktemp(name) / "mixed.gguf", types)
    )


@pytest.mark.parametrize("architecture", [*HYBRIDS, "glm4moe", "deepseek2"])
@pytest.mark.parametrize("name", DEVICES)
def test_the_trunk_and_the_mtp_layer_agree_with_transformers(name, architecture, checkpoint, tiny_gguf):
    bare, folder = Bare(name, tiny_gguf(architecture)), checkpoint(architecture)
    trunk, drafted = [], []
    for start, end in ((0, 30), (30, 31), (31, 42)):
        trunk.append(bare.run((0, IDS, start, end, end - start)))
        drafted.append(bare.draft((0, IDS, start, end, end - start)))
    for position, source in ((42, 10), (43, 0)):
        drafted.append(bare.draft((0, IDS, position, position + 1, 1), source))
    expected = reference_logits(folder, IDS[:42], bare.routed[:-1])
    assert_rows_agree(row_errors(np.concatenate(trunk), expected), architecture)
    expected = reference_mtp_logits(folder, IDS[:43], IDS[43:45], bare.routed)
    assert_rows_agree(row_errors(np.concatenate(drafted), expected), architecture)


@pytest.mark.parametrize("architecture", ["qwen4exp", "glm5-next"])
@pytest.mark.parametrize("name", DEVICES)
def test_following_a_step_leaves_the_state_that_drafting_from_each_row_does(name, architecture, tiny_gguf):
    bare = Bare(name, tiny_gguf(architecture))
    bare.run((0, IDS, 0, 50, 50))
    expected = bare.draft((0, IDS, 0, 50, 50))[-1]
    bare.run((1, IDS, 0, 50, 50))
    bare.run((1, IDS, 0, 50, 49), kind=Pass.FOLLOW, shift=1)
    assert bare.draft((1, IDS, 49, 50, 1), 49).tobytes() == expected.tobytes()
    assert not bare.backend.program.expert_layers(Pass.FOLLOW)


@pytest.mark.parametrize(
    ("architecture", "int8_kv"), [("qwen35moe", False), ("qwen4exp", False), ("qwen4exp", True)]
)
@pytest.mark.parametrize("name", BACKENDS)
def test_no_batch_changes_a_bit(name, architecture, int8_kv, mixed):
    path = mixed(architecture)
    whole = Bare(name if name == "cuda" else "cpu", path, int8_kv=int8_kv)
    expected, state = whole.run((0, IDS, 0, 90, 90)), whole.hash(0, 90)
    assert set(state) == {"kv", "delta_rule"} | (
        {"indexer", "ngram"} if architecture == "qwen4exp" else set()
    )

    # On a GPU the pages now lie in RAM, and the layers have to share room for one layer's worth.
    bare = Bare(name, path, int8_kv=int8_kv, resident_pages=1 if name == "cuda" else None)
    bare.read(1, OTHER, [0, 3])  # whatever a slot held is ignored
    bare.run((0, OTHER, 0, 5, 5), (1, IDS, 0, 2, 2))
    found = [bare.read(1, IDS, [2, 26, 27, 29])[24:]]
    spoiled = IDS[:34] + OTHER[34:]
    found.append(bare.run((1, spoiled, 29, 38, 1), (0, OTHER, 5, 9, 2))[:5])
    bare.run((1, IDS, 30, 34, 4), kind=Pass.KEEP)
    bare.run((1, IDS[:34] + OTHER, 34, 37, 0))
    found.append(bare.read(1, IDS, [34, 63, 66, 90]))
    assert np.concatenate(found).tobytes() == expected.tobytes()
    assert bare.hash(1, 90) == state


@pytest.mark.parametrize("name", DEVICES)
def test_a_sequence_moves_to_another_slot_and_other_pages(name, mixed):
    bare = Bare(name, mixed("qwen4exp"), resident_pages=2 if name == "cuda" else None)
    backend, program = bare.backend, bare.backend.program
    bare.run((0, IDS, 0, 70, 70))
    bare.run((1, OTHER, 0, 40, 40))
    page, state = np.empty(program.page_bytes, np.uint8), backend.host_memory(program.state_bytes)
    backend.read_page(PAGES[0][0], page)
    backend.write_page(PAGES[1][0], page)
    backend.copy_page(PAGES[1][1], PAGES[0][1])
    backend.read_state(0, state)
    backend.write_state(1, state)
    assert bare.run((1, IDS, 70, 74, 4)).tobytes() == bare.run((0, IDS, 70, 74, 4)).tobytes()
    assert bare.hash(0, 74) == bare.hash(1, 74)
