"""Strata's side of `strata bench disk`. It is a process of its own, so that its launch includes its imports.

It reads a Task on standard input, and writes a Report.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.pipeline import Config, Engine, StrataError, display
from strata.tools.bench import resources
from strata.tools.bench.workload import Figure
from strata.workers.messages import DiskUse, Statistics

DECODE_SHARE = 0.25  # of a figure's time, for one decode: a warm-up and three timed ones then fit


class Run(Struct):
    """One request."""

    figure: Figure
    is_timed: bool
    prompt: list[int]
    answer: list[int] = []  # Strata's, for the peer to read


class Task(Struct, kw_only=True):
    overrides: dict[str, object]
    started_at: float  # on the monotonic clock, which all processes share
    first_prompt: list[int]
    runs: list[Run]
    seconds: float  # for each figure


class Outcome(Struct):
    run: Run
    speed: float  # in tokens a second
    disk: DiskUse
    lookups: int


class Report(Struct):
    launch_s: float
    outcomes: list[Outcome]
    statistics: Statistics


def within(seconds: float, runs: Iterable[Run]) -> Iterator[Run]:
    """Leaves out the repeats of a figure on whose timed runs the caller has spent so many seconds."""
    spent: defaultdict[Figure, float] = defaultdict(float)
    for run in runs:
        if spent[run.figure] < seconds:
            start = time.perf_counter()
            yield run
            spent[run.figure] += (time.perf_counter() - start) * run.is_timed


def measure(task: Task) -> Report:
    with Engine(Config.load(None, task.overrides)) as engine:
        engine.generate(task.first_prompt, max_tokens=1)
        launch_s = time.monotonic() - task.started_at
        resources.wait_until_loaded(engine)
        loaded_s = time.monotonic() - task.started_at
        display.say(f"first token after {launch_s:.1f} s, loaded after {loaded_s:.1f} s")
        outcomes: list[Outcome] = []
        decode_speed = math.inf
        for run in within(task.seconds, task.runs):
            tokens = math.ceil(min(run.figure.decode, DECODE_SHARE * task.seconds * decode_speed))
            outcomes.append(_time(engine, run, tokens))
            decode_speed = outcomes[-1].speed if tokens else decode_speed
        return Report(launch_s, outcomes, engine.statistics())


def _time(engine: Engine, run: Run, decode: int) -> Outcome:
    figure, before, start = run.figure, engine.statistics(), time.perf_counter()
    result = engine.generate(run.prompt, max_tokens=decode + 1, ignore_eos=True, temperature=0)
    seconds = result.last_token_s - result.first_token_s if decode else time.perf_counter() - start
    speed = (decode or figure.prompt) / seconds
    display.say(f"{figure.name}: {speed:,.1f} tokens/s")
    old, new = (each.decode if figure.decode else each.prompt for each in (before, engine.statistics()))
    disk = DiskUse(
        **{key: getattr(new.disk, key) - getattr(old.disk, key) for key in DiskUse.__struct_fields__}
    )
    return Outcome(replace(run, answer=result.tokens), speed, disk, new.lookups.total - old.lookups.total)


if __name__ == "__main__":
    try:
        report = measure(msgspec.json.decode(sys.stdin.buffer.read(), type=Task))
    except StrataError as error:
        sys.exit(f"strata: {error}")
    sys.stdout.buffer.write(msgspec.json.encode(report))
