import json
import mmap
import os
import re
import statistics
from contextlib import closing

import numpy as np
import pytest
from bare import Bare
from benching import SHORT, bench, needs_peer

from strata.kernels.quant.formats import FORMATS
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import InputError, StrataError
from strata.tools.bench import resources
from strata.tools.bench.peer import Peer, cpu_settings, gpu_settings
from strata.tools.bench.peer_messages import Close, Load, Setting, Time, TimeBatch
from strata.tools.bench.workload import Figure, FreshPrompts, source_ids


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "stand-in.gguf"
    bench("stand-in", path, "--layers", 1, "--vocab", 2100)
    yield path
    path.unlink()


def test_the_stand_in_is_read_by_rising_ids(stand_in):
    file = GgufFile(stand_in)
    assert file.tensors["blk.0.ffn_up_exps.weight"].shape == (128, 768, 2048)
    assert source_ids(file, None) == range(1000, 2100)


@needs_peer
def test_the_stand_in_counts_upwards(stand_in):
    import llama_cpp

    model = llama_cpp.Llama(str(stand_in), n_ctx=64, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(list(range(2040, 2056)))
    assert model.scores[:16].argmax(axis=1).tolist() == list(range(2041, 2057))


@pytest.mark.parametrize("kind", ["gpt-oss-120b", "glm-4.5-air"])
def test_stand_ins_of_other_families_count_upwards_too(kind, tmp_path):
    bench(
        "stand-in",
        path := tmp_path / "model.gguf",
        "--kind",
        kind,
        "--layers",
        2,
        "--vocab",
        2048,
        "--experts",
        10,
    )
    assert Bare("cpu", path).read(0, range(1000, 1008), [0, 8]).argmax(axis=1).tolist() == [
        *range(1001, 1009)
    ]
    path.unlink()


def test_windows_have_the_rows_that_they_are_listed_under(stand_in):
    output = bench("windows", stand_in, "--repeats", 3, "--set", "device=[]")
    assert re.findall(r"^(\d) +[\d.]+ +[\d.]+x +100.0% +\d", output, re.MULTILINE)[:2] == ["1", "2"]


def test_other_models_read_real_text(tiny_gguf, tmp_path):
    file = GgufFile(tiny_gguf("qwen3moe"))
    assert len(source_ids(file, None)) > 50_000
    (tmp_path / "text").write_text("%%%")
    assert len(source_ids(file, tmp_path / "text")) == 3


@pytest.mark.parametrize("available", [35, 50, 1000])
def test_prompts_never_repeat_and_leave_room_to_decode(available):
    figures = [Figure(10, decode=16), Figure(3)]
    prompts = FreshPrompts(range(available), figures, rounds=4)
    taken = [(figure, prompts.take(figure)) for figure in figures * 4]
    assert len({ids[0] for _, ids in taken}) == 8
    for figure, ids in taken:
        assert ids == list(range(ids[0], ids[0] + figure.prompt))
        assert ids[-1] + figure.decode + 1 < available
    with pytest.raises(InputError, match="needs at least 35 tokens of text, and has 34"):
        FreshPrompts(range(34), figures, rounds=4)


@pytest.mark.parametrize(("share", "whole", "caches"), [(0, 0, 0), (0.25, 0, 2), (0.7, 2, 2), (1, 3, 0)])
def test_the_peer_gets_the_same_expert_bytes(tiny_gguf, share, whole, caches):
    layers, *cached = gpu_settings(GgufFile(tiny_gguf("qwen3moe")), share, longest_prompt=4096)
    assert (layers.cpu_layers, layers.cache_bytes, layers.ubatch) == (3 - whole, 0, 4096)
    budget = int(share * 3 * 16 * 3 * 256 * 256 * 4)
    assert [(setting.cpu_layers, setting.cache_bytes) for setting in cached] == [(3, budget)] * caches


@needs_peer
def test_the_peer_runs_every_setting_and_explains_a_failure(tiny_gguf):
    load = Load(path=str(tiny_gguf("qwen3moe")), gpu=None, cpu_layers=2, threads=1, context=32)
    with closing(Peer(load, cpu_settings(16))) as peer:
        assert peer.finish_loading().startswith("llama-cpp-python")
        for setting in peer.settings:
            assert peer.ask(Time(setting.name, [5, 6, 7], [8, 9])).seconds
        peer.ask(Close(peer.settings[1].name))
        with pytest.raises(StrataError, match="llama_decode failed"):
            peer.ask(Time(peer.settings[0].name, [10**6], []))


@pytest.mark.parametrize("peer", ["--no-peer", pytest.param("--peer", marks=needs_peer)])
def test_batch_runs_whole_jobs(tiny_gguf, peer):
    output = bench(
        "batch",
        tiny_gguf("qwen3moe", "Q8_0"),
        "--prompts",
        3,
        "--max-tokens",
        1,
        "--repeats",
        2,
        "--set",
        "device=[]",
        peer,
    )
    assert re.search(r"3 prompts of [\d,]+ tokens \([1-9]\d* cached\), and 3 generated", output)
    assert re.search(r"job / one request +[\d.]+x(?s:.*)with prefill +[\d.]+ +[1-9]", output)
    assert "median of 2 runs" in output and ("llama.cpp / Strata" in output) == (peer == "--peer")


def test_row_cost_runs_a_job_on_an_engine(tiny_gguf):
    assert re.search(r"\n *300( +[\d.]+){4} MiB", bench("row-cost", tiny_gguf("qwen3moe", "Q8_0"), 300))


def test_rows_measures_a_job_and_its_resume():
    output = bench("rows", 500)
    assert re.search(r"500 +[\d.]+ KiB( +[\d.]+){3}( +[\d.]+ MiB){2}", output)


@needs_peer
@pytest.mark.parametrize("unified", [True, False])
def test_the_peer_hands_its_sequences_on_to_waiting_prompts(tiny_gguf, unified):
    """llama.cpp refuses a batch whose positions do not follow those that a sequence holds."""
    load = Load(path=str(tiny_gguf("qwen3moe")), gpu=None, cpu_layers=0, threads=1, context=32)
    prompts = [[5, 6, 7, *range(10 + count, 11 + 2 * count)] for count in range(7)]
    answers = [[9] * (1 + count % 4) for count in range(7)]
    with closing(Peer(load, [Setting(name="two", ubatch=8, sequences=2, unified=unified)])) as peer:
        peer.finish_loading()
        assert peer.ask(TimeBatch("two", prompts, answers)).seconds


def test_cores_are_confined_and_given_back():
    before = os.sched_getaffinity(0)
    with resources.confined(1):
        assert os.sched_getaffinity(0) == {min(before)}
    assert os.sched_getaffinity(0) == before
    with pytest.raises(InputError, match="--cores is 9999"), resources.confined(9999):
        pass


def test_ram_counts_touched_shared_memory():
    before, size = resources.proportional_bytes(os.getpid()), 64 << 20
    with mmap.mmap(-1, size) as shared:
        np.frombuffer(shared, np.uint8).fill(1)
        assert resources.proportional_bytes(os.getpid()) - before == pytest.approx(size, rel=0.3)


def test_vram_is_the_drop_over_all_gpus(tmp_path, monkeypatch):
    def report(used):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 7\necho {used}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    assert resources.vram_freed_by(lambda: report(500)) is None
    assert resources.vram_freed_by(lambda: report(100)) == 400 << 20


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("device.0.expert_cache=1GiB", "use --vram-share"),
        ("model.source=other.gguf", "model.source cannot be set"),
        ("model.context=30", "model.context is 30, and the benchmark needs 34"),
    ],
)
def test_settings_that_would_spoil_the_comparison_are_refused(tiny_gguf, setting, message):
    with pytest.raises(InputError, match=message):
        bench("compare", tiny_gguf("qwen3moe"), *SHORT, "--no-peer", "--set", "device=[]", "--set", setting)


@needs_peer
def test_compare_gives_the_peer_its_best_for_each_figure(tiny_gguf, tmp_path):
    options = ("--cores", 1, "--set", "device=[]", "--json", tmp_path / "out.json")
    output = bench("compare", tiny_gguf("qwen3moe", "Q8_0"), *SHORT, *options)
    report = json.loads((tmp_path / "out.json").read_text())
    assert list(report["figures"]) == ["decode", "prompt 9", "prompt 33"]
    for name, figure in report["figures"].items():
        runs = [side["rates"][name] for side in report["peers"] if name in side["rates"]]
        assert [len(rates) for rates in runs] == [3] * (2 if name == "decode" else 4)
        assert figure["peer"] == max(map(statistics.median, runs))
        assert figure["ratio"] == statistics.median(report["strata"]["rates"][name]) / figure["peer"]
        assert f"{figure['ratio']:.2f}x" in output
    assert report["cores"] == 1
    assert sum(report["strata_decode_lookups"]) == 3 * 6 * 3 * 4  # rounds, steps, layers, top-k
    assert sum(report["strata_ram_bytes"].values()) > report["file_bytes"]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compare_without_the_peer_gives_a_device_its_share(tiny_gguf, tmp_path, backend, monkeypatch):
    said = []
    monkeypatch.setattr("strata.pipeline.display.say", said.append)
    options = ("--vram-share", 0.5, "--set", f"device.0.backend={backend}", "--json", tmp_path / "out.json")
    output = bench("compare", tiny_gguf("qwen3moe", "Q8_0"), *SHORT, "--no-peer", *options)
    totals = json.loads((tmp_path / "out.json").read_text())["strata_statistics"]
    assert totals["cache_bytes"] / totals["expert_bytes"] == pytest.approx(0.5, abs=0.05)
    assert "llama.cpp" not in output
    assert sum(line.startswith("prompt 9: Strata ") for line in said) == 3


def test_every_type_is_timed_beside_the_ram_limit():
    lines = re.findall(r"^(\w+)(?: +[\d.]+){5}%", bench("types", "--mib", 32), re.MULTILINE)
    assert lines == list(FORMATS)
