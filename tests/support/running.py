"""Runs the `strata` command and watches its processes."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

STRATA = str(Path(sys.executable).with_name("strata"))
CPU_ALONE = {"device": []}
CPU_DEVICE = {"device.0.backend": "cpu", "device.0.expert_cache": "25%"}
WORKERS = ("router", "primary", "planner", "cpu")


def settings(model, topology=CPU_ALONE, **dotted):
    """Engine overrides for a small run. In keywords, `__` stands for the dot."""
    small = {"model.source": str(model), "model.context": 256, "sampling.max_tokens": 8}
    small["sampling.temperature"] = 0  # the tiny Qwen models would get their family's sampling
    small["planner.remember"] = False  # or one test's hits would depend on the tests before it
    return small | topology | {key.replace("__", "."): value for key, value in dotted.items()}


def set_options(overrides):
    return [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]


def strata(*arguments, cwd, **options):
    command = [STRATA, *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=120, **options)


@contextlib.contextmanager
def started(command, cwd):
    """A process in its own group, as a shell would start it. It never outlives the test."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [str(part) for part in command]
    with subprocess.Popen(command, cwd=cwd, process_group=0, errors="replace", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(text):
    return [json.loads(line) for line in text.split("\n") if line]


def bits(path):
    """By id, all of each result row that may not depend on how the job ran."""
    rows = read_rows(path.read_text())
    return {row["id"]: {key: row[key] for key in row if key not in ("usage", "lookups")} for row in rows}


def workers_of(pid):
    found = {}
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if "strata.workers.main" in (command := child.cmdline()):
                found[command[-1]] = child
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds):
    """Whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
