"""Shows that a job's rows cost the same however many there are, with the engine running."""

import os
from pathlib import Path

from strata.pipeline import Engine
from strata.pipeline.display import say
from strata.shm.sizes import size
from strata.tools.bench import resources
from strata.tools.bench.batch import time_job
from strata.tools.tables import print_table

_PREFIX = [11, 12, 13, 14]  # rows begin alike, as a template's do, and that is the prefix cache's hard case
_BASE, _DIGITS, _MAX_TOKENS = 200, 3, 2


def run(model: str, counts: list[int], overrides: dict[str, object]) -> None:
    lines = []
    for count in counts:
        with Engine(overrides={"model.source": model, **overrides}, batch_job=True) as engine:
            say(f"running {count:,} rows")
            pids, setup = engine.health().pids, engine.health().description
            before = {name: _cpu_seconds(pid) for name, pid in pids.items()}
            seconds, *_ = time_job(engine, [_prompt(row) for row in range(count)], _MAX_TOKENS)
            spent = {name: _cpu_seconds(pid) - before[name] for name, pid in pids.items()}
            each = (f"{1e3 * total / count:.2f}" for total in (seconds, spent["primary"], spent["router"]))
            lines.append((f"{count:,}", *each, size(resources.proportional_bytes(pids["primary"]))))
    header = ("rows", "ms a row", "the primary's CPU ms", "the router's CPU ms", "the primary's RAM")
    print_table(header, lines, f"{Path(model).name} on {setup}")


def _prompt(row: int) -> list[int]:
    return _PREFIX + [20 + row // _BASE**place % _BASE for place in range(_DIGITS)]


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
