"""Files that release 0.1.0 wrote, in one job on a tiny model, still open whole."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from strata.pipeline import Config, InputError
from strata.pipeline.batch.state import changed_settings, read_state
from strata.tools.report import read_recording, read_statistics
from strata.workers.planner.profile import read_profile

WRITTEN = Path(__file__).parents[1] / "recorded/0.1.0"
REPORT = json.loads((WRITTEN / "report.json").read_text())
CONFIG = Config.load(WRITTEN / "strata.toml", {"sampling.max_tokens": 8})


def holds(new, old):
    """Whether every key of `old` is in `new`, with the same value."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_a_config_keeps_its_keys_and_defaults():
    paths = {"planner.profile": "/job/prof.json", "job.prompts": "/job/prompts.jsonl"}
    assert holds(as_json(Config.load(CONFIG, paths)), REPORT["config"])


def test_a_report_keeps_its_statistics_and_has_no_timeline():
    assert holds(as_json(read_statistics(WRITTEN / "report.json")), REPORT["statistics"])
    with pytest.raises(InputError, match="repeat the run with --report"):
        read_recording(WRITTEN / "report.json")


def test_a_job_resumes_with_its_own_config():
    path = WRITTEN / "results.jsonl.strata-job"
    assert holds(as_json(state := read_state(path)), json.loads(path.read_text()))
    assert changed_settings(state, CONFIG) == []


def test_a_profile_keeps_its_counts():
    path = WRITTEN / "profile.json"
    uses = read_profile(str(path), SimpleNamespace(layers=3, experts=16))
    assert uses.reshape(3, 16).tolist() == json.loads(path.read_text())["uses"]
