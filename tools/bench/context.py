"""Times what a coding agent does: a long context, and then short additions to it."""

import statistics
from collections.abc import Mapping, Sequence

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import Engine, InputError, display
from strata.shm.sizes import size
from strata.tools.bench import resources
from strata.tools.bench.workload import source_ids
from strata.tools.tables import print_table

_ADDITIONS = (177, 500, 900)
_REPEATS, _DECODE = 3, 64
_ROOM = _REPEATS * sum(_ADDITIONS) + _DECODE


def run(overrides: Mapping[str, object], depths: list[int]) -> None:
    context = max(depths) + max(_ADDITIONS) + 1
    base = {"model.context": context, "job.slots": 1, "speculation.drafter": "none"}
    # A prefix cache in RAM would inflate the RAM figure, but a recurrent model needs it for snapshots.
    with display.progress_bars() as progress:
        model = source.resolve(str(overrides["model.source"]), progress)
    if not any(".ssm_" in name for name in GgufFile(model).tensors):
        base["prefill.parked"] = 0
    with Engine(
        overrides={**base, "sampling.ignore_eos": True, "sampling.temperature": 0, **overrides}
    ) as engine:
        ids = source_ids(GgufFile(engine.spec.model_path), None)
        if len(ids) < (needed := max(depths) + _ROOM + len(depths)):
            raise InputError(f"the benchmark needs {needed:,} tokens of text, and has {len(ids):,}")
        for length in (min(depths), *_ADDITIONS):  # warms up each batch size
            engine.generate(list(reversed(ids[length : 2 * length])), max_tokens=2)
        spacing = (len(ids) - max(depths) - _ROOM) // len(depths)
        lines = [_measure(engine, ids[index * spacing :], depth) for index, depth in enumerate(depths)]
        title = f"{engine.health().description}; {engine.machine.cpu}"
    additions = (f"add {count}, ms" for count in _ADDITIONS)
    print_table(("context", "read, s", "read, tok/s", "decode, tok/s", *additions, "RAM"), lines, title)


def _measure(engine: Engine, ids: Sequence[int], depth: int) -> list[str]:
    context, start = list(ids[:depth]), depth + _DECODE
    read = engine.generate(context, max_tokens=_DECODE + 1)
    decode_rate = _DECODE / (read.last_token_s - read.first_token_s)
    line = [
        f"{depth:,}",
        f"{read.first_token_s:.2f}",
        f"{depth / read.first_token_s:,.0f}",
        f"{decode_rate:.1f}",
    ]
    for count in _ADDITIONS:
        seconds = []
        for _ in range(_REPEATS):
            seconds.append(
                engine.generate(context + list(ids[start : start + count]), max_tokens=1).first_token_s
            )
            start += count
        line.append(f"{1000 * statistics.median(seconds):.0f}")
    return [*line, size(sum(map(resources.proportional_bytes, engine.health().pids.values())))]
