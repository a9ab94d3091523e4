"""Experts on disk and unpinned RAM, through real processes and the commands. See test_expert_store.py too."""

import json
import os
import shutil
import time

import psutil
import pytest
from benching import bench, needs_peer
from running import CPU_ALONE, STRATA, set_options, settings, started, strata, workers_of, write_rows
from topologies import DEVICES, devices, mixed_model, on_device, outcome, random_ids, scripted_drafts

from strata.pipeline import Engine, StrataError
from strata.pipeline.launch import machine
from strata.tools.bench import disk, ram_limit
from strata.tools.bench.stand_in import QWEN3, write_stand_in

COMMON = {
    "job__state_hash": True,
    "sampling__ignore_eos": True,
    "sampling__max_tokens": 16,
    "cpu__threads": 1,
}
PROMPTS = [random_ids(length, seed=length) for length in (1, 30, 130)]


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


def answer_together(engine):
    futures = [engine.submit(prompt, temperature=1, seed=3) for prompt in PROMPTS]
    return [future.result() for future in futures]


@pytest.mark.parametrize(("ram", "pinned"), [("50%", "auto"), ("10%", 0)])
@pytest.mark.parametrize("backend", DEVICES)
def test_stages_helpers_drafts_and_batches_keep_their_bits(
    model, backend, ram, pinned, monkeypatch, tmp_path
):
    with Engine(overrides=settings(model, devices(backend, "primary 100%"), **COMMON)) as engine:
        expected = answer_together(engine)
    scripted_drafts(monkeypatch, tmp_path, PROMPTS)(expected, wrong_every=3)
    topology = devices(backend, "stage 15%", "peer 15%", "primary 15%", "helper 15%")
    limits = {"memory__experts": ram, "memory__pinned": pinned, "prefill__chunk": 50}
    with Engine(overrides=settings(model, topology, **limits, **COMMON)) as engine:
        assert list(map(outcome, answer_together(engine))) == list(map(outcome, expected))
        statistics = engine.statistics()
    assert statistics.drafts.accepted and statistics.prompt.disk.lookups
    assert statistics.location_names == ["disk", "RAM", "stage0", "peer1", "primary", "helper3"]
    assert len(statistics.locations) == 3 * 16 and 0 in statistics.locations


@pytest.mark.gpu
def test_kv_and_an_embedding_that_cannot_be_pinned_go_to_the_gpu(tiny_gguf):
    answers = []
    for limits in ({}, {"memory__pinned": 0, "memory__experts": "10%"}):
        changes = {"model__kv_resident": 64, **limits, **COMMON}
        with Engine(
            overrides=settings(tiny_gguf("qwen4exp", "Q8_0"), on_device("cuda"), **changes)
        ) as engine:
            answers.append(list(map(outcome, answer_together(engine))))
    assert answers[0] == answers[1]


def test_the_arena_keeps_to_its_budget_and_a_truncated_file_ends_the_run(model, tmp_path):
    copy = shutil.copyfile(model, tmp_path / "copy.gguf")
    with Engine(overrides=settings(copy, on_device("cpu"), memory__experts="1MiB", **COMMON)) as engine:
        answer_together(engine)
        planner = psutil.Process(engine.health().pids["planner"])
        (arena,) = (each for each in planner.memory_maps() if "strata-arena" in each.path)
        assert arena.rss <= 1.5 * 2**20  # with the bounce buffer
        os.truncate(copy, copy.stat().st_size - 1)
        with pytest.raises(StrataError, match=r"copy\.gguf was truncated while in use"):
            engine.generate(PROMPTS[2][::-1])


def test_the_commands_show_the_disks_share(model, tmp_path):
    options = set_options(settings(model, CPU_ALONE, memory__experts="25%"))
    run = strata("run", "--prompt", "one two", "--stats", "--report", "run.json", *options, cwd=tmp_path)
    assert "lookups read from disk" in run.stderr
    statistics = json.loads((tmp_path / "run.json").read_text())["statistics"]
    from_disk = sum(statistics[phase]["disk"]["lookups"] for phase in ("prompt", "decode"))
    total = sum(sum(statistics[phase]["lookups"].values()) for phase in ("prompt", "decode"))
    assert 0 < from_disk < total and statistics["decode"]["disk"]["bytes"] > 0
    table = strata("inspect", "lookups", "run.json", cwd=tmp_path).stdout
    assert f"{from_disk / total:.1%}" in next(line for line in table.splitlines() if "all" in line.split())


def bench_disk(model, *arguments):
    sizes = ["--prompt", "40", "--decode", "4", "--depth", "8", "--repeats", "2"]
    return bench("disk", model, *sizes, *arguments, *set_options({"device": [], "memory.experts": "25%"}))


def test_the_benchmark_reports_the_first_token_the_speeds_and_the_drive(model):
    printed = bench_disk(model, "--no-peer")
    for text in ("first token", "prompt 40", "lookups from disk", "of the drive's rate"):
        assert text in printed


@needs_peer
@pytest.mark.slow
def test_a_side_that_runs_out_of_time_still_has_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LEAST_BOUND", 0)
    write_stand_in(model := tmp_path / "stand-in.gguf", QWEN3, layers=1, vocabulary=2048, experts=16)
    printed = bench_disk(model, "--seconds", 0.001, "--json", tmp_path / "disk.json")
    report = json.loads((tmp_path / "disk.json").read_text())
    for figures in report["figures"].values():
        assert len(figures["decode"]) == len(figures["prompt 40"]) == 1
    assert list(report["unfinished"].values()) == ["prompt 40"] and "< 40,000.0" in printed


def test_the_benchmarks_limit_really_takes_ram():
    before = psutil.Process().memory_info().rss
    with ram_limit.smaller_ram(machine.probe().available_bytes - (400 << 20)):
        assert psutil.Process().memory_info().rss > before + (100 << 20)


@pytest.mark.gpu
def test_a_gpu_that_waits_while_every_process_is_paused_does_not_give_up(model, tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "hi", "max_tokens": 200, "ignore_eos": True}] * 400
    )
    changes = {"supervisor__patience_s": 15, "memory__experts": "10%", "job__slots": 1}
    options = set_options(settings(model, on_device("cuda", "0%"), **changes))
    with started([STRATA, "run", "--prompts", rows, *options], tmp_path) as process:
        assert '"tokens"' in process.stdout.readline(), process.stderr.read()
        workers = workers_of(process.pid)
        everyone = [workers.pop("planner"), *workers.values(), psutil.Process(process.pid)]
        for each in everyone:  # the planner first, so that the GPU is left waiting for a plan
            each.suspend()
            time.sleep(0.02)
        time.sleep(16)
        for each in everyone:
            each.resume()
        assert all('"tokens"' in process.stdout.readline() for _ in range(5)), process.stderr.read()
