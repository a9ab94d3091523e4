import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import msgspec
import numpy as np
import psutil
import pytest
from running import CPU_DEVICE, is_gone, settings, wait_until
from tiny_models import VOCABULARY

from strata import pipeline
from strata.pipeline import Engine, InputError, StrataError
from strata.pipeline.launch import machine
from strata.pipeline.processes import Processes

CONTEXT = 2048
ENDLESS = {"max_tokens": CONTEXT, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("granitemoe")


@pytest.fixture(scope="module")
def engine(model):
    with Engine(overrides=settings(model, CPU_DEVICE, model__context=CONTEXT, job__slots=2)) as engine:
        yield engine


def test_the_public_names():
    names = "Config Engine InputError Request Result SamplingParams StrataError Tool"
    assert pipeline.__all__ == names.split()


def test_a_result_adds_up(engine):
    result = engine.generate([5, 6, 7], ignore_eos=True)
    assert msgspec.structs.astuple(result.usage) == (3, 8, 0)
    assert result.lookups.total == (3 + 8 - 1) * 4 * 3  # rows, top-k, layers
    assert 0 < result.first_token_s <= result.last_token_s
    assert (result.seed, result.state_hash) == (None, None)


def test_a_prompt_is_never_truncated_and_a_full_context_ends_the_answer(engine):
    with pytest.raises(InputError, match=r"2,?100.*2,?048") as refusal:
        engine.generate([5] * 2100)
    assert refusal.value.code == "context_length_exceeded"
    result = engine.generate([6] * (CONTEXT - 3), **ENDLESS)
    assert (result.finish_reason, len(result.tokens)) == ("length", 3)


def test_threads_get_their_own_answers(engine):
    prompts = [f"question {number}" for number in range(12)]
    alone = [engine.generate(prompt).tokens for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert [result.tokens for result in pool.map(engine.generate, prompts)] == alone


def test_a_request_without_a_seed_reports_one_that_repeats_it(engine):
    first, second = (engine.generate("hi", temperature=5) for _ in range(2))
    assert first.seed != second.seed
    assert engine.generate("hi", temperature=5, seed=first.seed).tokens == first.tokens


def test_closing_a_stream_cancels_it_running_or_queued(engine):
    streams = [engine.stream("hi", **ENDLESS) for _ in range(3)]
    next(streams[0])
    for stream in reversed(streams):
        stream.close()
    assert [stream.result.finish_reason for stream in streams] == ["cancelled"] * 3
    assert streams[0].result.tokens and not streams[2].result.tokens


def test_cancelled_futures_free_their_slots(engine):
    before = engine.statistics().decode.rows
    futures = [engine.submit("hi", **ENDLESS) for _ in range(4)]
    assert all(future.cancel() for future in futures)
    assert engine.generate("hi").tokens
    assert engine.statistics().decode.rows - before < CONTEXT


def test_perplexity_follows_from_the_logits_of_each_piece(model):
    tokens = np.random.default_rng(0).integers(3, VOCABULARY, 40).tolist()
    logprobs = []
    with Engine(overrides=settings(model, model__context=16)) as engine:
        for piece in (tokens[:16], tokens[16:32], tokens[32:]):
            logits = engine.logits(piece).astype(np.float64)
            normalized = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            logprobs += [normalized[place, token] for place, token in enumerate(piece[1:])]
        score = engine.score(tokens)
        with pytest.raises(InputError, match="at least 2"):
            engine.score([5])
        with pytest.raises(InputError, match="40 tokens"):
            engine.logits(tokens)
    assert (score.tokens, score.predicted) == (40, 37)
    assert score.perplexity == pytest.approx(math.exp(-np.mean(logprobs)), rel=1e-4)


def test_closing_fails_requests_saves_the_profile_and_leaves_nothing(model, tmp_path):
    profile, descriptors = tmp_path / "profile", psutil.Process().num_fds()
    overrides = settings(model, CPU_DEVICE, model__context=CONTEXT, planner__profile=profile)
    with Engine(overrides=overrides) as engine:
        workers = [psutil.Process(pid) for pid in engine.health().pids.values()]
        stream = engine.stream("hi", **ENDLESS)
        next(stream)
    for use in (lambda: list(stream), lambda: engine.generate("hi")):
        with pytest.raises(StrataError, match="closed"):
            use()
    assert all(map(is_gone, workers)) and profile.stat().st_size
    assert psutil.Process().num_fds() <= descriptors


def test_an_engine_outlives_the_thread_that_made_it(model):
    with ThreadPoolExecutor(1) as pool:
        engine = pool.submit(Engine, overrides=settings(model)).result()
    assert engine.generate("hi").tokens
    workers = [psutil.Process(pid) for pid in engine.health().pids.values()]
    del engine
    assert wait_until(lambda: all(map(is_gone, workers)), 10)


def test_a_script_needs_no_main_guard_and_no_close(model, engine, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from strata.pipeline import Engine\n"
        f"engine = Engine(overrides={settings(model)!r})\n"
        "print(engine.generate('hi').tokens)\n"
    )
    (tmp_path / "zmq.py").write_text("raise SystemExit('the working folder was imported')")
    done = subprocess.run([sys.executable, "-P", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{engine.generate('hi').tokens}\n")
    assert "died" not in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def no_spawning(monkeypatch):
    monkeypatch.delattr(Processes, "spawn")


@pytest.mark.usefixtures("no_spawning")
class TestRefusedBeforeLoading:
    def test_a_model_that_cannot_fit(self, model, monkeypatch):
        small = msgspec.structs.replace(machine.probe(), available_bytes=1 << 20)
        monkeypatch.setattr(machine, "probe", lambda: small)
        with pytest.raises(InputError, match=r"needs [\d.]+ [MG]iB of RAM \(.+\), but 1.0 MiB is available"):
            Engine(overrides=settings(model))

    def test_a_foreign_file(self, tmp_path):
        (tmp_path / "page.gguf").write_text("<html>Not found</html>" * 10)
        with pytest.raises(InputError, match=r"page\.gguf"):
            Engine(overrides=settings(tmp_path / "page.gguf"))

    def test_a_truncated_file(self, model, tmp_path):
        (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:100_000])
        with pytest.raises(InputError, match=r"cut\.gguf.*100,?000"):
            Engine(overrides=settings(tmp_path / "cut.gguf"))

    def test_an_unknown_architecture(self, model, tmp_path):
        (tmp_path / "other.gguf").write_bytes(model.read_bytes().replace(b"granitemoe", b"marble_moe"))
        with pytest.raises(InputError, match=r"marble_moe.*granitemoe"):
            Engine(overrides=settings(tmp_path / "other.gguf"))

    def test_an_unsupported_type(self, model, tmp_path):
        data, name = bytearray(model.read_bytes()), b"blk.1.ffn_up_exps.weight"
        data[data.index(name) + len(name) + 4 + 3 * 8] = gguf.GGMLQuantizationType.TQ1_0  # after its shape
        (tmp_path / "other.gguf").write_bytes(data)
        with pytest.raises(InputError, match=r"blk\.1\.ffn_up_exps\.weight has the type TQ1_0.*Q4_K"):
            Engine(overrides=settings(tmp_path / "other.gguf"))

    def test_a_context_beyond_the_models(self, model):
        with pytest.raises(InputError, match=r"8,?192"):
            Engine(overrides=settings(model, model__context=9000))

    def test_a_profile_that_cannot_be_saved(self, model, tmp_path):
        with pytest.raises(InputError, match=r"planner\.profile"):
            Engine(overrides=settings(model, CPU_DEVICE, planner__profile=tmp_path / "absent/profile"))

    def test_no_model(self):
        with pytest.raises(InputError, match=r"model\.source"):
            Engine()
