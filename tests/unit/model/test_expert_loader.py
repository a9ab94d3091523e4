"""A blob is the same however its expert is cut into reads."""

import pytest
from backends import read_blobs

from strata.kernels.graph.program import Limits
from strata.model import expert_loader
from strata.model.architectures import trace_model
from strata.model.gguf.reader import GgufFile


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss", "gemma4"])
def test_the_size_of_the_reads_changes_no_byte(tiny_gguf, architecture, monkeypatch):
    program, weights = trace_model(GgufFile(tiny_gguf(architecture, "Q8_0")), Limits(16, 64, 1, 2))
    whole = read_blobs(weights, program.experts)
    assert whole.any()
    for size in (1, 25_000):
        monkeypatch.setattr(expert_loader, "_PART_BYTES", size)
        assert read_blobs(weights, program.experts).tobytes() == whole.tobytes()
