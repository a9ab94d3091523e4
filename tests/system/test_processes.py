"""Real processes: deaths, interrupts, limits and idleness."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from running import (
    CPU_DEVICE,
    STRATA,
    WORKERS,
    is_gone,
    set_options,
    settings,
    started,
    wait_until,
    workers_of,
    write_rows,
)

from strata.pipeline import Engine, Request, StrataError
from strata.pipeline.processes import Processes

DEADLINE_S = 5
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def overrides(tiny_gguf):
    return settings(tiny_gguf("granitemoe"), CPU_DEVICE, model__context=8192, job__slots=2)


@pytest.fixture
def long_job(overrides, tmp_path):
    """A command whose first row comes at once, and whose others take minutes."""
    rows = [{"prompt": "hi", "max_tokens": 1}] + [{"prompt": "hi", **ENDLESS}] * 100
    return [STRATA, "run", "--prompts", write_rows(tmp_path / "rows.jsonl", rows), *set_options(overrides)]


def all_end(process, workers):
    return wait_until(lambda: process.poll() is not None and all(map(is_gone, workers.values())), DEADLINE_S)


@pytest.mark.parametrize("victim", [*WORKERS, "supervisor"])
def test_killing_any_process_ends_all_and_names_it(long_job, tmp_path, victim):
    with started(long_job, tmp_path) as process:
        assert '"tokens"' in process.stdout.readline()
        workers = workers_of(process.pid)
        assert set(workers) == set(WORKERS)
        workers.get(victim, process).kill()
        assert all_end(process, workers)
        errors = process.stderr.read()
    assert "Traceback" not in errors
    if victim == "supervisor":
        assert errors.count(f"the supervisor (pid {process.pid}) died") == 1
    else:
        assert f"the {victim} worker (pid {workers[victim].pid}) was killed by SIGKILL" in errors
        assert process.returncode == 1


STUCK_ROUTER = """
import ctypes, os
from strata.workers.main import _die_with_supervisor

supervisor_pid = os.getpid()
if os.fork():
    os.wait()
_die_with_supervisor("router", supervisor_pid)
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
print(os.getpid(), flush=True)
libc.pthread_mutex_lock(mutex)  # no signal ends this wait
"""


def test_a_router_inside_a_native_wait_ends_with_its_supervisor(tmp_path):
    with started([sys.executable, "-P", "-c", STUCK_ROUTER], tmp_path) as process:
        router = psutil.Process(int(process.stdout.readline()))
        assert wait_until(lambda: router.status() == psutil.STATUS_SLEEPING, DEADLINE_S)
        process.kill()
        ended = all_end(process, {"router": router})
        if not ended:
            router.kill()
        assert ended
        assert process.stderr.read().count(f"the supervisor (pid {process.pid}) died") == 1


def test_ctrl_c_during_load_ends_all(long_job, tmp_path):
    with started(long_job, tmp_path) as process:
        assert wait_until(lambda: len(workers_of(process.pid)) == len(WORKERS), 60)
        workers = workers_of(process.pid)
        workers["cpu"].suspend()  # so that the load cannot finish first
        os.killpg(process.pid, signal.SIGINT)
        assert all_end(process, workers)
        assert process.returncode == 130
        assert "Traceback" not in process.stderr.read()


def test_a_death_ends_a_chat_that_waits_for_the_keyboard(overrides, tmp_path):
    with started([STRATA, "run", *set_options(overrides)], tmp_path) as process:
        assert any("Ctrl-D" in line for line in process.stderr)
        workers = workers_of(process.pid)
        workers["planner"].terminate()
        assert all_end(process, workers)
        assert "planner worker" in (errors := process.stderr.read()) and "SIGTERM" in errors


def test_busy_is_healthy_and_a_death_fails_every_request(overrides):
    with Engine(overrides=overrides) as engine:
        futures = [engine.submit([5] * 8000, **ENDLESS) for _ in range(5)]
        time.sleep(0.5)
        assert engine.health().ok and not futures[-1].done()
        os.kill(engine.health().pids["cpu"], signal.SIGKILL)
        assert "the cpu worker" in str(futures[-1].exception(DEADLINE_S))
        assert not engine.health().ok and "the cpu worker" in engine.health().error
        with pytest.raises(StrataError, match="the cpu worker"):
            engine.generate("hi")


def test_idle_is_healthy_and_cheap_but_frozen_fails(overrides):
    patience_s = 3
    with Engine(overrides=overrides | {"supervisor.patience_s": patience_s}) as engine:
        engine.generate("hi")
        workers = {name: psutil.Process(pid) for name, pid in engine.health().pids.items()}
        everyone = [psutil.Process(), *workers.values()]
        for process in everyone:
            process.cpu_percent()
        time.sleep(patience_s + 1)
        assert max(process.cpu_percent() for process in everyone) < 5
        assert engine.health().ok

        workers["router"].suspend()
        with pytest.raises(StrataError, match=r"the router worker .* is frozen"):
            engine.generate("hi")
        assert wait_until(lambda: all(map(is_gone, workers.values())), DEADLINE_S)


def test_two_engines_run_with_a_long_tmpdir_and_no_named_memory(overrides, tmp_path, monkeypatch):
    temporary = tmp_path / ("t" * 120)
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with Engine(overrides=overrides) as first, Engine(overrides=overrides) as second:
        assert first.generate("hi").tokens == second.generate("hi").tokens
        mappings = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in first.health().pids.values())
        assert "/memfd:strata-" in mappings and "/dev/shm" not in mappings
        assert list(temporary.iterdir()) == []


def test_a_run_needs_no_locked_memory(overrides, tmp_path):
    command = ["bash", "-c", 'ulimit -l 64 && exec "$@"', "-", STRATA, "run", "--prompt", "hi"]
    with started([*command, "--output", "out.jsonl", *set_options(overrides)], tmp_path) as process:
        assert process.wait(120) == 0
    assert '"tokens"' in (tmp_path / "out.jsonl").read_text()


def test_a_run_goes_on_after_every_process_was_paused_for_longer_than_the_patience(overrides, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi", "max_tokens": 40, "ignore_eos": True}] * 400)
    patient = set_options(overrides | {"supervisor.patience_s": 2})
    with started([STRATA, "run", "--prompts", rows, *patient], tmp_path) as process:
        assert '"tokens"' in process.stdout.readline()
        everyone = [psutil.Process(process.pid), *workers_of(process.pid).values()]
        for each in everyone:
            each.suspend()
        time.sleep(2.5)
        for each in everyone:
            each.resume()
        lines = [process.stdout.readline() for _ in range(12)]  # more than the pipe held before the pause
        assert all('"tokens"' in line for line in lines), process.stderr.read()
        assert process.poll() is None


def test_the_model_file_is_opened_once(tiny_gguf, tmp_path, monkeypatch):
    """It is replaced before any worker starts, and deleted before the first grammar is compiled."""
    original = tiny_gguf("granitemoe")
    path = shutil.copy(original, tmp_path / "model.gguf")
    request = Request(prompt="hi", schema={"enum": ["red", "green"]})
    with Engine(overrides=settings(original, sampling__temperature=0)) as engine:
        expected = engine.generate(request, state_hash=True)
    spawn = Processes.spawn

    def replace_and_spawn(*arguments):
        shutil.copy(tiny_gguf("qwen3moe"), tmp_path / "other.gguf").replace(path)
        spawn(*arguments)

    monkeypatch.setattr(Processes, "spawn", replace_and_spawn)
    with Engine(overrides=settings(path, CPU_DEVICE, sampling__temperature=0)) as engine:
        path.unlink()
        result = engine.generate(request, state_hash=True)
    assert (result.text, result.state_hash) == (expected.text, expected.state_hash)
