"""Times decode steps of several rows from one completion, which is what checking drafts costs."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack

from msgspec.structs import astuple

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import Config, Engine, InputError, StrataError
from strata.pipeline.launch.devices import choose_device
from strata.tools.bench import stand_in, vram_limit
from strata.tools.bench.compare import hardware
from strata.tools.tables import percent, print_table

_ROWS = (1, 2, 4, 6)
_WARM_UP = 6  # rounds
_MATCH = 24  # ids that tell the drafter where the completion stands
_DISTANCE = 512  # other ids in between, so that the cache has forgotten the completion's experts


def run(model: str, overrides: Mapping[str, object], repeats: int, vram_total: int | None) -> None:
    """The prompt holds the completion, so every draft is right. `max_tokens` then sets a step's rows."""
    file = GgufFile(source.resolve(model))
    if not stand_in.is_stand_in(file):
        raise InputError(f"{model} is not a stand-in, and only a stand-in's completions are known beforehand")
    length = _MATCH + (_WARM_UP + repeats) * sum(rows + 1 for rows in _ROWS) + 1
    ids = range(stand_in.FIRST_ID, file.tensors["token_embd.weight"].shape[0])
    if len(ids) < length + _DISTANCE:
        raise InputError(f"the benchmark needs {length + _DISTANCE:,} ids, and the stand-in has {len(ids):,}")
    text = [*ids[:length], *ids[-_DISTANCE:], *ids[:_MATCH]]
    base = {"model.source": str(file.paths[0]), "model.context": len(text) + length, "job.slots": 1}
    drafting = {"speculation.drafter": "suffix", "speculation.window": max(_ROWS), "speculation.min_p": 0}
    config = Config.load(None, {**base, **drafting, **overrides})
    device = choose_device(config)
    gpu = device.index if device and device.is_gpu else None
    with ExitStack() as limit:
        if vram_total:
            if gpu is None:
                raise InputError("--vram needs a GPU")
            limit.enter_context(vram_limit.smaller_card(gpu, vram_total))
        engine = Engine(config)
    with engine:
        _measure(engine, text, _WARM_UP)
        steps = _measure(engine, text, repeats)
        title = f"{engine.health().description}; {hardware(engine.machine, gpu)}"

    medians = {rows: statistics.median(seconds for seconds, _ in runs) for rows, runs in steps.items()}
    lines = [
        (
            rows,
            f"{1000 * medians[rows]:.2f}",
            f"{medians[rows] / medians[1]:.2f}x",
            percent(sum(hit_rate for _, hit_rate in steps[rows]), len(steps[rows])),
            len(steps[rows]),
        )
        for rows in _ROWS
        if rows in steps
    ]
    print_table(("rows", "step, ms", "of one row's", "hits", "steps"), lines, title)


def _measure(engine: Engine, text: list[int], rounds: int) -> dict[int, list[tuple[float, float]]]:
    """Each step's seconds and hit rate, by its rows. The completions are added to `text`."""
    steps: dict[int, list[tuple[float, float]]] = {}
    before = engine.statistics().decode
    for rows in _ROWS * rounds:
        completion = engine.generate(text, max_tokens=rows + 1, ignore_eos=True, temperature=0).tokens
        if completion != list(range(text[-1] + 1, text[-1] + rows + 2)):
            raise StrataError(f"the stand-in followed {text[-1]} with {completion}, and should count upwards")
        text += completion
        after = engine.statistics().decode
        if after.rounds - before.rounds == 1:  # else the engine found so many drafts not worth their cost
            hits = after.lookups.primary - before.lookups.primary
            lookups = sum(astuple(after.lookups)) - sum(astuple(before.lookups))
            steps.setdefault(rows, []).append((after.seconds - before.seconds, hits / lookups))
        before = after
    return steps
