"""The real Granite's perplexity, against transformers and llama.cpp."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from tiny_models import GRANITE, reference_logits

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Engine
from strata.tools.bench.workload import manual_paragraphs

pytestmark = pytest.mark.granite

CONTEXT = 256
TEXT = "\n\n".join(manual_paragraphs()[:40])


def engine_for(model):
    return Engine(overrides={"model.source": str(model), "model.context": CONTEXT})


def mean_surprise(logits, targets):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return (np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(targets)), targets]).mean()


def test_q8_0_is_within_two_percent_of_transformers(granite_folder):
    with engine_for(GRANITE) as engine:
        ids = Tokenizer(GgufFile(engine.spec.model_path)).encode(TEXT)[:CONTEXT]
        found = engine.score(ids).perplexity
    expected = math.exp(mean_surprise(reference_logits(granite_folder, ids)[:-1], ids[1:]))
    assert found == pytest.approx(expected, rel=0.02)


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp's tools on PATH")
@pytest.mark.slow
def test_a_file_from_llama_quantize_is_within_three_percent_of_llama_cpp(tmp_path):
    context = CONTEXT // 2  # this build of llama.cpp may be slow
    model, text = tmp_path / "Q4_0.gguf", tmp_path / "text"
    text.write_text(TEXT)
    quantize = ["llama-quantize", "--allow-requantize", source.resolve(GRANITE), model, "Q4_0", "1"]
    subprocess.run(quantize, check=True, capture_output=True)
    options = f"--ctx-size {context} --chunks 1 --threads 1 --no-escape --no-warmup".split()
    score = ["llama-perplexity", "--model", model, "--file", text, *options]
    log = subprocess.run(
        score, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ).stdout
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])

    ids, half = Tokenizer(GgufFile(model)).encode(TEXT)[:context], context // 2  # it scores the second half
    with engine_for(model) as engine:
        found = math.exp(mean_surprise(engine.logits(ids)[half:-1], ids[half + 1 :]))
    assert found == pytest.approx(expected, rel=0.03)  # over so few tokens, rounding alone gives 1.5%
