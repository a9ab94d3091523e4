"""A real Ray cluster, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from datetime import date
from pathlib import Path

import psutil
import pytest
from running import (
    STRATA,
    bits,
    is_gone,
    set_options,
    settings,
    started,
    strata,
    wait_until,
    workers_of,
)
from scripted_jobs import read_table, write_table

from strata.pipeline import Config, InputError, StrataError
from strata.pipeline.batch.cluster import Share, _Pool, divide
from strata.pipeline.launch import machine

ROWS = [
    {"id": n, "body": f"question {n}", "max_tokens": 1 + n % 9, "day": date(2024, 1, 2)} for n in range(170)
]
ROWS[7] |= {"body": "x" * 999}
TRIED = 160
RAY_ON_LOOPBACK = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")

HEAD = """
import sys
from strata.pipeline.batch.local_ray import confined_to_loopback
with confined_to_loopback() as options:
    import ray
    small = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 200 << 20}
    ray.init("local", **options, **small, include_dashboard=False)
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
MAP_BATCHES = """
import json, ray, sys
from strata.pipeline.batch import Answerer
address, rows, overrides = map(json.loads, sys.argv[1:])
ray.init(address, log_to_driver=False)
pool = ray.data.ActorPoolStrategy(size=1)
answers = ray.data.from_items(rows).map_batches(
    Answerer, fn_constructor_kwargs={"overrides": overrides}, batch_size=4, compute=pool
)
with open("answers", "w") as file:
    json.dump(answers.take_all(), file)
"""


@pytest.fixture(scope="module")
def loopback_only(tmp_path_factory):
    """No process that starts meanwhile can reach beyond this machine. Each attempt is stopped and logged."""
    folder = tmp_path_factory.mktemp("loopback")
    source = Path(__file__).parents[1] / "support/loopback_only.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "stop.so", source, "-ldl"], check=True)
    (log := folder / "log").touch()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        patch.setenv("LD_PRELOAD", str(folder / "stop.so"))
        patch.setenv("LOOPBACK_ONLY_LOG", str(log))
        patch.setenv("RAY_TMPDIR", sockets)  # their paths must be short
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)  # a proxy on loopback would pass calls on
        # Ray only starts if the interception works. Listening on all addresses contacts nobody.
        probe = [sys.executable, "-c", "import socket; socket.socket().listen()"]
        assert subprocess.run(probe, capture_output=True).returncode and log.read_text() == "listen 0.0.0.0\n"
        log.write_text("")
        yield log


@pytest.fixture(scope="module")
def cluster(loopback_only, tmp_path_factory):
    """Its address."""
    with pytest.MonkeyPatch.context() as patch:
        for name in RAY_ON_LOOPBACK:  # for those who join
            patch.setenv(name, "0")
        command, pipes = (
            [sys.executable, "-P", "-c", HEAD],
            dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
        )
        with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("head"), text=True, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
    assert loopback_only.read_text() == ""


@pytest.fixture(scope="module")
def overrides(tiny_gguf):
    job = {"job.template": "Say {{ body }}", "job.system": "Be brief.", "job.schema": {"type": "string"}}
    engine = {"sampling.temperature": 1.5, "job.state_hash": True, "job.slots": 8}
    return settings(tiny_gguf("granitemoe", "Q8_0")) | engine | job


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    table = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    return write_table(tmp_path_factory.mktemp("prompts") / "in.xlsx", table)


@pytest.fixture(scope="module")
def alone(overrides, prompts):
    """The results of one engine, without Ray."""
    options = ["--prompts", prompts, "--limit", TRIED, "--output", "out", *set_options(overrides)]
    assert "159 done, 1 failed" in strata("run", *options, cwd=prompts.parent).stderr
    return bits(prompts.with_name("out"))


def actors_under(head):
    found = []
    for process in head.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "primary" in workers_of(process.pid):  # the router has children too
                found.append(process)
    return found


def test_a_local_cluster_keeps_to_loopback_and_gives_the_same_bits_though_an_actor_is_killed(
    loopback_only, overrides, prompts, alone, tmp_path, monkeypatch
):
    for name in RAY_ON_LOOPBACK:  # the command itself must see to that
        monkeypatch.delenv(name, raising=False)
    actors, results = min(2, machine.probe().usable_cores), tmp_path / "out.parquet.strata-rows"
    options = ["--prompts", prompts, "--limit", TRIED, "--output", "out.parquet", *set_options(overrides)]
    with started([STRATA, "run", *options, "--ray", "local", "--actors", actors], tmp_path) as job:
        assert wait_until(
            lambda: job.poll() is not None or (results.exists() and results.stat().st_size), 120
        )
        victim = actors_under(psutil.Process(job.pid))[0]
        workers = workers_of(victim.pid).values()
        victim.kill()
        assert results.read_bytes().count(b"\n") < TRIED
        assert wait_until(lambda: all(map(is_gone, workers)), 5)
        answers, errors = job.communicate(timeout=180)
    assert (job.returncode, answers, loopback_only.read_text()) == (1, "", "")
    assert "159 done, 1 failed" in errors and bits(results) == alone
    table = [(row["id"], row["answer"]) for row in read_table(tmp_path / "out.parquet")]
    assert table == [(number, alone[number].get("text")) for number in range(TRIED)]


@pytest.mark.slow
def test_an_actor_that_cannot_start_says_why(cluster, overrides, prompts, tmp_path):
    options = ["--prompts", prompts, "--limit", 1, "--set", "planner.profile=absent/profile"]
    done = strata("run", *options, "--ray", cluster, *set_options(overrides), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert "the actor on 127.0.0.1 cannot start: planner.profile" in done.stderr


def test_an_address_where_nothing_listens_is_refused(loopback_only, overrides, prompts, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = ["--ray", f"127.0.0.1:{closed.getsockname()[1]}", *set_options(overrides)]
        done = strata("run", "--prompts", prompts, *options, cwd=tmp_path)
    assert done.returncode == 1 and "cannot join the Ray cluster" in done.stderr


@pytest.mark.timeout(method="thread")  # the watch itself uses the alarm signal
def test_a_wait_for_a_node_that_is_gone_ends(monkeypatch):
    def batches():
        yield "first"
        time.sleep(60)

    monkeypatch.setattr("strata.pipeline.batch.cluster._living_nodes", lambda: [{"CPU": 1}])
    pool = _Pool(Config.load(None, {"supervisor.patience_s": 1}), "", Share(2, 1, 0), rows_left=2)
    watched = pool._watched(batches())
    assert next(watched) == "first"
    with pytest.raises(StrataError, match="room for 1 of the 2 actors"):
        next(watched)


def test_map_batches_gives_the_same_bits_and_keeps_other_columns(cluster, overrides, alone, tmp_path):
    rows = [row | {"day": None, "topic": f"t{row['id']}"} for row in ROWS[:10]]
    arguments = map(json.dumps, (cluster, rows, overrides))
    subprocess.run(
        [sys.executable, "-P", "-c", MAP_BATCHES, *arguments], cwd=tmp_path, check=True, timeout=180
    )
    answers = sorted(json.loads((tmp_path / "answers").read_text()), key=lambda row: row["id"])
    assert [row["topic"] for row in answers] == [row["topic"] for row in rows]
    assert answers.pop(7)["error"] == alone[7]["error"]["message"]
    for row in answers:
        expected = alone[row["id"]]
        assert (row["generated_text"], row["error"]) == (expected["text"], "")
        assert json.loads(row["result"])["state_hash"] == expected["state_hash"]


@pytest.mark.parametrize(
    ("nodes", "changes", "actors", "share"),
    [
        ([{"CPU": 16}, {"CPU": 8}, {}], {}, None, Share(2, 8, 0)),
        ([{"CPU": 16}], {}, 3, Share(3, 5, 0)),
        ([{"CPU": 2}, {"CPU": 32, "GPU": 4}], {}, None, Share(4, 8, 1)),
        ([{"CPU": 32, "GPU": 4}], {"device": [], "cpu.threads": 6}, 5, Share(5, 6, 0)),
        ([{"CPU": 2}], {}, 3, None),
        ([{"CPU": 8}], {"device.0.backend": "cuda"}, None, None),
    ],
)
def test_actors_divide_the_cluster_or_are_refused(nodes, changes, actors, share):
    config = Config.load(None, changes)
    if share:
        assert divide(config, nodes, actors) == share
    else:
        with pytest.raises(InputError, match=r"the cluster has \d CPUs and 0 GPUs"):
            divide(config, nodes, actors)
