"""What a real run records, and `strata inspect exchange` and `timeline` on it."""

import itertools
import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
import tomli_w
from running import set_options, settings, strata, write_rows
from topologies import DEVICES, devices, mixed_model, random_ids

from strata.kernels.transfers.schedule import schedule
from strata.pipeline import InputError
from strata.pipeline.recording import RecordingEngine
from strata.tools.bench import exchange as bench
from strata.tools.inspect.exchange import show_exchange
from strata.tools.inspect.replays import replay_captured
from strata.tools.inspect.timeline.command import show_timeline
from strata.tools.inspect.timeline.tracks import find_tracks
from strata.tools.report import read_recording, read_statistics

LAYERS = 3
HELPERS = ("helper2", "peer3", "helper4")


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module", params=DEVICES)
def report(request, model, tmp_path_factory):
    """Of a job on five devices. Its name tries to end the page's script."""
    folder = tmp_path_factory.mktemp("recorded")
    topology = devices(request.param, "stage 25%", "primary 15%", "helper 30%", "peer 15%", "helper 15%")
    topology["device"][0]["layers"] = 1
    overrides = settings(model, {}, cpu__threads=1, prefill__chunk=40, planner__pcie_share=0.5)
    (folder / "strata.toml").write_text(tomli_w.dumps(topology))
    rows = [{"prompt": random_ids(100, seed), "max_tokens": 12, "ignore_eos": True} for seed in (1, 2)]
    prompts, path = write_rows(folder / "in.jsonl", rows), folder / "<!--<script>&.json"
    done = strata("run", "--prompts", prompts, "--report", path, *set_options(overrides), cwd=folder)
    assert done.returncode == 0, done.stderr
    return path


def changed(report, folder, change):
    content = json.loads(report.read_text())
    change(content)
    (folder / "changed.json").write_text(json.dumps(content))
    return folder / "changed.json"


def spans_of(recording, worker, *activities):
    (found,) = (each for each in recording.workers if each.name == worker)
    return [span for span in found.spans if span.activity in activities]


def test_the_planners_schedules_are_those_that_the_validator_passes(report):
    phases = read_recording(report).phases
    replays = replay_captured(phases)
    assert [each.fingerprint for each in phases] == [
        f"{each.schedules[each.chosen].fingerprint:016x}" for each in replays
    ]
    links = {
        (phase.endpoints[each.source], phase.endpoints[each.targets[0]])
        for phase in phases
        for each in phase.transfers
    }
    returns = {("helper2", "host"), ("helper4", "host"), ("peer3", "primary"), ("primary", "peer3")}
    assert links == returns | {("host", name) for name in ("stage0", "primary", *HELPERS)}


def test_helpers_get_a_prompts_rows_in_the_order_of_the_schedule(report):
    recording, orders = read_recording(report), Counter()
    rung = {}
    for name in HELPERS:
        for span in reversed(spans_of(recording, name, "rows in", "experts")):
            rung[span.step, span.layer, name] = span.start_ns - span.late_ns
    for phase in recording.phases:
        starts = schedule(phase.phase()).starts
        # A helper's dispatch comes right before its return.
        dispatched = {
            phase.endpoints[each.source]: starts[index - 1]
            for index, each in enumerate(phase.transfers)
            if each.source > 1
        }
        if len(dispatched) == len(HELPERS):
            order = tuple(sorted(dispatched, key=dispatched.get))
            assert order == tuple(sorted(order, key=lambda name: rung[phase.step, phase.layer, name]))
            orders[order] += 1
    assert set(orders) - {HELPERS}, "not only the order of the config"


def test_no_fill_starts_before_its_slot(report):
    recording, waits = read_recording(report), 0
    plans = {(span.step, span.layer): span for span in spans_of(recording, "planner", "plan")}
    phases = {(phase.step, phase.layer): phase for phase in recording.phases}
    for name in HELPERS:
        for span in spans_of(recording, name, "fill"):
            phase = phases.get((span.step, span.layer))
            if phase and len(phase.phase().sides()) == 2:
                continue  # it has no rival
            if not span.late_ns:  # only the end of the step may release it early
                assert span.start_ns > plans[span.step, LAYERS - 1].start_ns
            elif phase:
                planned, own = schedule(phase.phase()), phase.endpoints.index(name)
                slots = [
                    planned.starts[index] * phase.horizon_ns // planned.horizon
                    for index, each in enumerate(phase.transfers)
                    if each.targets == [own] and each.address < 2**44
                ]
                assert span.start_ns - span.late_ns >= plans[span.step, span.layer].start_ns + min(slots)
                waits += min(slots) > 0
    assert waits


def test_the_timeline_agrees_with_the_statistics_and_the_phases(report):
    recording, statistics = read_recording(report), read_statistics(report)
    assert recording.skipped_ns is None
    rounds = statistics.prompt.rounds + statistics.decode.rounds
    steps = spans_of(recording, "primary", "step")
    assert (len(steps), sum(step.amount for step in steps)) == (
        rounds,
        statistics.prompt.rows + statistics.decode.rows,
    )
    plans = {(span.step, span.layer): span for span in spans_of(recording, "planner", "plan")}
    assert sorted(plans) == list(itertools.product(range(1, rounds + 1), range(LAYERS)))
    for name in ("stage0", "primary"):
        scheduled = sum(
            each.bytes
            for phase in recording.phases
            for each in phase.transfers
            if (each.source, phase.endpoints[each.targets[0]]) == (0, name)
        )
        assert scheduled == sum(span.amount for span in spans_of(recording, name, "fetch", "fill")) > 0
        for post in spans_of(recording, name, "rows out"):
            assert post.start_ns <= plans[post.step, post.layer].start_ns
    for helper in statistics.helpers:
        filled = sum(span.amount for span in spans_of(recording, helper.worker, "fill"))
        assert filled >= helper.filled_bytes * 0.9 > 0  # the last may still have been under way
    given, taken = spans_of(recording, "stage0", "hand on"), spans_of(recording, "primary", "hand in")
    assert [span.amount for span in given] == [span.amount for span in taken]
    assert all(
        one.start_ns + one.duration_ns <= other.start_ns for one, other in zip(given, taken, strict=True)
    )


def test_inspect_exchange_shows_every_policy_and_side(report):
    done = strata("inspect", "exchange", report, cwd=report.parent)
    assert done.returncode == 0, done.stderr
    (fingerprint,) = re.findall(r"the run's fingerprint was (\w{16})", done.stdout)
    assert re.search(rf"remaining directional \(chosen\) .* {fingerprint}", done.stdout)
    assert len(re.findall(r"(?m)^(static|remaining|waves).*% +\w{16}$", done.stdout)) == 6
    assert "host sends" in done.stdout


def test_the_trace_has_each_worker_and_link_with_late_entry_apart(report, tmp_path):
    done = strata("inspect", "timeline", report, "--perfetto", "trace.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found, ends = set(), Counter()
    for event in events:
        if event["ph"] == "X":
            found.add((names[event["tid"]], event["name"]))
            assert event["ts"] >= ends[event["tid"]] - 1e-6 and event["dur"] >= 0
            ends[event["tid"]] = event["ts"] + event["dur"]
    assert found >= {
        *((name, "experts") for name in ("stage0", "primary", "cpu", *HELPERS)),
        *(("primary", "trunk"), ("planner", "plan"), ("cpu", "late entry")),
        *(("host -> primary", "fetch"), ("stage0 -> host", "hand on")),
    }
    assert any({(f"host -> {name}", "fill"), (f"host -> {name}", "late entry")} <= found for name in HELPERS)
    assert all(name in done.stdout for name in names.values()) and "entry spread" in done.stdout


def test_the_page_stands_alone_and_keeps_names_as_text(report, tmp_path):
    show_timeline(report, tmp_path / "page.html", None)
    page = (tmp_path / "page.html").read_text()
    assert "http" not in page and "src=" not in page and report.name not in page
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    assert data["title"] == report.name
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'browser'}"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=60,
    ).stdout
    assert "<h1>Timeline of &lt;!--&lt;script&gt;&amp;.json</h1>" in shown
    assert "Step 1: 40 rows" in shown and "<td>host → primary</td>" in shown


def test_a_long_run_keeps_whole_steps_of_its_start_and_its_end(model):
    with RecordingEngine(overrides=settings(model, speculation__drafter="none", cpu__threads=1)) as engine:
        for seed in range(8):
            engine.generate(random_ids(1, seed), max_tokens=250, ignore_eos=True)
        recording = engine.recording()
    steps = [span.step for span in spans_of(recording, "primary", "step")]
    assert (steps[0], steps[-1]) == (1, 2000) and 1800 < len(steps) < 1900
    assert Counter(span.step for span in spans_of(recording, "primary", "experts")) == dict.fromkeys(
        steps, LAYERS
    )
    (track,) = find_tracks(recording)
    assert len(track.lines()) == 1 and len(track.bars) == len(steps) * (3 * LAYERS + 1)


def first_phase(content):
    return content["recording"]["phases"][0]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda content: content.pop("recording"), "recorded no timeline"),
        (lambda content: content["recording"].update(version=2, phases=7), "recording of version 2"),
        (lambda content: content["recording"].update(phases=[]), "holds no phase"),
        (lambda content: first_phase(content).update(endpoints=["host"]), "phase 0: .* not listed"),
        (lambda content: first_phase(content).update(dependencies=[[0, 9999]]), "phase 0: dependency 0"),
        (lambda content: first_phase(content).update(transfers=[[0, [64], 0, 1]]), "not a report"),
    ],
)
def test_a_report_without_a_sound_recording_is_refused_but_keeps_its_statistics(
    report, tmp_path, change, complaint
):
    path = changed(report, tmp_path, change)
    with pytest.raises(InputError, match=complaint):
        show_exchange(path, None)
    assert read_statistics(path) == read_statistics(report)


def test_bad_options_are_refused(report, tmp_path):
    with pytest.raises(InputError, match="the phases are 0 to"):
        show_exchange(report, 10**6)
    with pytest.raises(InputError, match="different files"):
        show_timeline(report, report, None)
    with pytest.raises(InputError, match="cannot write"):
        show_timeline(report, tmp_path / "no" / "page.html", None)


def test_the_benchmark_covers_captured_and_synthetic_phases(report, monkeypatch, capsys):
    monkeypatch.setattr(bench, "_SEEDS", 1)
    monkeypatch.setattr(bench, "_TIMED_TRANSFERS", 1)
    bench.run([report], 1000)
    shown = capsys.readouterr().out
    assert "over 8 rows" in shown and len(re.findall(r"(?m)^\d+ +1,000 ", shown)) == 3
    assert re.findall(r"point-to-point +(\d+)", shown) == ["4", "8", "16", "32", "64"]
