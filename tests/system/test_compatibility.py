"""Files that earlier releases wrote still open whole. tests/recorded says how they were made."""

import csv
import json
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from running import read_rows, strata
from scripted_jobs import run_job

from strata.pipeline import Config, InputError
from strata.pipeline.batch.state import read_state
from strata.tools.bench.table_report import read_lines
from strata.tools.report import read_recording, read_statistics
from strata.workers.planner.profile import read_profile

RECORDED = Path(__file__).parents[1] / "recorded"
RELEASES = {"0.1.0": SimpleNamespace(layers=3, experts=16), "0.2.0": SimpleNamespace(layers=2, experts=8)}
each_release = pytest.mark.parametrize("release", RELEASES)


def holds(new, old):
    """Whether every key of `old` is in `new`, with the same value."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def stored(release, name):
    return json.loads((RECORDED / release / name).read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDED / "0.2.0", tmp_path / "job")


@each_release
def test_a_config_keeps_what_it_sets(release):
    path = RECORDED / release / "strata.toml"
    written = tomllib.loads(path.read_text())
    for table, key in [("planner", "profile"), ("job", "prompts")]:
        if table in written:
            written[table][key] = str(path.with_name(written[table][key]))
    assert holds(as_json(Config.load(path)), written)


@each_release
def test_a_report_keeps_its_statistics(release):
    statistics = read_statistics(RECORDED / release / "report.json")
    assert holds(as_json(statistics), stored(release, "report.json")["statistics"])


def test_a_report_keeps_its_recording_if_it_has_one():
    recording = stored("0.2.0", "report.json")["recording"]
    assert holds(as_json(read_recording(RECORDED / "0.2.0/report.json")), recording)
    with pytest.raises(InputError, match="repeat the run with --report"):
        read_recording(RECORDED / "0.1.0/report.json")


@each_release
def test_a_profile_keeps_its_counts(release):
    shape = RELEASES[release]
    uses = read_profile(str(RECORDED / release / "profile.json"), shape)
    assert uses.reshape(shape.layers, shape.experts).tolist() == stored(release, "profile.json")["uses"]


@each_release
def test_a_jobs_state_keeps_its_keys(release):
    state = read_state(RECORDED / release / "results.jsonl.strata-job")
    assert holds(as_json(state), stored(release, "results.jsonl.strata-job"))


def test_a_bench_table_keeps_its_lines():
    assert holds(as_json(read_lines(RECORDED / "0.2.0/table.json")), stored("0.2.0", "table.json")["lines"])


def test_a_job_resumes_on_its_converted_model_with_the_defaults_that_it_began_with(folder):
    """Today's defaults would sample this model, let answers run on, and take the prompt of 8,215 tokens."""
    (folder / "strata.toml").unlink()
    results, begun = folder / "results.jsonl", (folder / "results.jsonl").read_text()
    kept = "".join(line for line in begun.splitlines(keepends=True) if '"long"' not in line)
    results.write_text(kept)
    job = ["run", "model.gguf", "--prompts", "prompts.jsonl", "--output", results, "--set", "device=[]"]
    for options in (["--limit", 11], []):  # the second run reads the migrated state
        done = strata(*job, *options, "--set", "job.state_hash=true", cwd=folder)
        assert done.returncode == 1 and "resuming after" in done.stderr
    assert "12 done, 1 failed" in done.stderr and results.read_text().startswith(kept)

    def fields(path, *keys):
        rows = read_rows(path.read_text())
        return {row["id"]: row["error"]["code"] if "error" in row else [*map(row.get, keys)] for row in rows}

    assert fields(results, "seed", "row_hash") == fields(folder / "unbroken.jsonl", "seed", "row_hash")

    # Answers are those of one build, so this one makes them afresh, with the old defaults spelled out.
    old = ("sampling.temperature=0", "sampling.top_k=0", "sampling.top_p=1", "sampling.max_tokens=256")
    settings = [f"--set={each}" for each in (*old, "model.context=8192", "job.state_hash=true", "device=[]")]
    strata(*job[:4], "--output", "afresh.jsonl", *settings, cwd=folder)
    keys = ("text", "tokens", "finish_reason", "state_hash")
    resumed, afresh = fields(results, *keys), fields(folder / "afresh.jsonl", *keys)
    remaining = resumed.keys() - {row["id"] for row in read_rows(kept)}
    assert len(remaining) == 5 and all(resumed[name] == afresh[name] for name in remaining)


def test_a_job_that_wrote_json_lines_under_a_tables_name_ends_as_that_table(folder):
    earlier = read_rows((folder / "answers.csv").read_text())
    table = (folder / "table.csv").read_text().replace("Remarks", "N")  # that column was no key then
    (folder / "table.csv").write_text(table)
    summary, requests = run_job(folder / "table.csv", folder / "answers.csv")
    assert (summary.earlier, summary.done, len(requests)) == (2, 3, 1)
    with (folder / "answers.csv").open(newline="") as file:
        answers = {row["ID"]: row["answer"] for row in csv.DictReader(file, delimiter=";")}
    assert answers == {row["id"]: row["text"] for row in earlier} | {"9": "four"}
