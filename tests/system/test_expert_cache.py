"""The expert cache adapts, keeps a profile, and copes with less than it wants."""

import json

import pytest
from running import settings
from topologies import DEVICES, mixed_model, on_device, random_ids

from strata.pipeline import Engine, InputError

LOOP = {"logit_bias": {9: 100}, "max_tokens": 60}  # one token again and again routes to few experts


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


def hit_rate(result):
    return result.lookups.primary / result.lookups.total


def half_cached(model, backend="cpu", **changes):
    return settings(model, on_device(backend, "50%"), speculation__drafter="none", **changes)


@pytest.mark.parametrize("share", [0.0, 1.0, "auto"])
@pytest.mark.parametrize("backend", DEVICES)
def test_the_cache_adapts_at_any_share(model, backend, share):
    with Engine(overrides=half_cached(model, backend, planner__pcie_share=share)) as engine:
        first = engine.generate([9], **LOOP | {"max_tokens": 1})
        engine.generate([9], **LOOP)
        assert hit_rate(first) < 0.8
        assert hit_rate(engine.generate([9], **LOOP)) > 0.95


@pytest.mark.parametrize("backend", DEVICES)
def test_guesses_beat_chance_and_count_as_fetches(model, backend):
    with Engine(overrides=half_cached(model, backend, prefill__chunk=2)) as engine:
        engine.generate(random_ids(250, seed=0), max_tokens=1)
        phase = engine.statistics().prompt
    assert (
        phase.fetched_ahead >= phase.used_ahead > 0.47 * phase.fetched_ahead > 0
    )  # chance gives 0.44 at most
    assert phase.lookups.pcie >= phase.used_ahead


def test_a_saved_profile_warms_the_next_start(model, tmp_path):
    path = tmp_path / "profile.json"
    for runs in (1, 2):
        with Engine(overrides=half_cached(model, planner__profile=str(path))) as engine:
            first = engine.generate([9], **LOOP | {"max_tokens": 1})
            engine.generate([9], **LOOP)
        assert (hit_rate(first) == 1) == (runs == 2)
        saved = json.loads(path.read_text())
        assert (saved["format"], saved["version"]) == ("strata-profile", 1)
        assert [sum(layer) for layer in saved["uses"]] == [runs * 61 * 4] * 3


def test_by_default_a_run_starts_warm_and_a_damaged_history_is_passed_over(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    overrides = half_cached(model)
    del overrides["planner.remember"]
    hits = []
    for runs in range(2):
        with Engine(overrides=overrides) as engine:
            hits.append(hit_rate(engine.generate([9], **LOOP | {"max_tokens": 1})))
            engine.generate([9], **LOOP)
        (costs,) = tmp_path.glob("strata/history/*/costs-*.json")
        assert json.loads(costs.read_text())[0]["cpu_ns_per_byte"] > 0
        if runs == 0:
            costs.write_text('[{"cpu_ns_per_byte": -1}]')
    assert hits[0] < hits[1] == 1
    (profile := costs.with_name("profile.json")).write_text("torn")
    with Engine(overrides=overrides | {"device": []}) as engine:
        engine.generate([9], max_tokens=1)
    assert [sum(layer) for layer in json.loads(profile.read_text())["uses"]] == [4] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "is not an expert profile"),
        ('{"format": "strata-profile", "version": 1, "uses": [[1, 2]]}', "1 layers of 2 experts.*3 of 16"),
    ],
)
def test_a_foreign_profile_is_refused_and_left_alone(model, tmp_path, content, cause):
    path = tmp_path / "profile.json"
    path.write_text(content)
    with pytest.raises(InputError, match=cause):
        Engine(overrides=half_cached(model, planner__profile=str(path)))
    assert path.read_text() == content


@pytest.mark.parametrize("backend", DEVICES)
def test_the_route_prior_trades_bits_for_hits_and_says_so(model, backend, capfd):
    results = []
    for prior in (0.0, 100.0):
        with Engine(
            overrides=half_cached(model, backend, planner__route_prior=prior, prefill__chunk=8)
        ) as engine:
            results.append(engine.generate(random_ids(40, seed=0), state_hash=True))
        assert ("route_prior is on" in capfd.readouterr().err) == (prior > 0)
    assert hit_rate(results[1]) > hit_rate(results[0]) + 0.1
    assert results[0].state_hash != results[1].state_hash
