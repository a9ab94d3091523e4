import json
import shutil

import pytest
from tiny_models import FEW_EXPERTS, rewrite

from strata.model.convert.converter import convert
from strata.model.gguf.reader import GgufFile
from strata.model.sampling import DefaultSampling, default_sampling

QWEN = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, DefaultSampling(QWEN, "family")),
        (
            {"temperature": 0.7, "top_p": 0.8},
            DefaultSampling(QWEN | {"temperature": 0.7, "top_p": 0.8}, "file"),
        ),
        ({"do_sample": True}, DefaultSampling(QWEN | {"temperature": 1.0}, "file")),
        ({"do_sample": False, "temperature": 2}, DefaultSampling(QWEN | {"temperature": 0.0}, "file")),
        ({"top_k": -1, "min_p": 0.05}, DefaultSampling(QWEN | {"top_k": 0, "min_p": 0.05}, "file")),
        ({"temperature": "warm", "top_p": 7, "top_k": None}, DefaultSampling(QWEN, "family")),
    ],
)
def test_a_conversion_records_the_generation_config(checkpoint, tmp_path, generation, expected):
    folder = shutil.copytree(checkpoint("qwen3moe", **FEW_EXPERTS), tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps(generation))
    convert(folder, tmp_path / "model.gguf", "F32")
    assert default_sampling(GgufFile(tmp_path / "model.gguf")) == expected


def test_a_family_without_advice_is_greedy_unless_the_file_has_llama_cpps_keys(tiny_gguf, tmp_path):
    model = tiny_gguf("granitemoe")
    assert default_sampling(GgufFile(model)) == DefaultSampling({"temperature": 0.0}, "greedy")
    keys = {"general.sampling.top_k": 40, "general.sampling.penalty_repeat": 1.05}
    found = default_sampling(GgufFile(rewrite(model, tmp_path / "model.gguf", keys)))
    assert found == DefaultSampling({"temperature": 1.0, "top_k": 40, "repetition_penalty": 1.05}, "file")
