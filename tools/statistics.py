"""The table of `--stats`."""

from msgspec.structs import astuple

from strata.pipeline.display import size
from strata.tools.tables import TIERS, percent, print_table
from strata.workers.messages import Phase, Statistics

_TIMINGS = {
    "plan": "plan",
    "quantize": "quantize",
    "jobs": "jobs",
    "run": "run",
    "fetch": "fetch",
    "gpu_wait": "GPU wait",
}


def show_statistics(statistics: Statistics) -> None:
    prompt, decode = _column(statistics.prompt), _column(statistics.decode)
    lookups = statistics.prompt.lookups + statistics.decode.lookups
    title = (
        f"{statistics.device}: {size(statistics.cache_bytes)} of {size(statistics.expert_bytes)} of experts "
        f"cached, hit rate {percent(lookups.primary + lookups.other_gpu, lookups.total)} "
        f"over all {lookups.total:,} lookups"
    )
    rows = [(name, prompt[name], decode[name]) for name in prompt]
    print_table(("", "prompt", "decode"), rows, title, stderr=True)


def _column(phase: Phase) -> dict[str, str]:
    def per_round(milliseconds: float) -> str:
        return f"{milliseconds / phase.rounds:.3f}" if phase.rounds else "-"

    lookups = phase.lookups
    return {
        "tokens/s": f"{phase.rows / phase.seconds:,.1f}" if phase.seconds else "-",
        "tokens": f"{phase.rows:,}",
        "rounds": f"{phase.rounds:,}",
        "ms per round": per_round(phase.seconds * 1000),
        **{f"  {label}": per_round(phase.milliseconds.get(name, 0.0)) for name, label in _TIMINGS.items()},
        "lookups": f"{lookups.total:,}",
        **{f"  {tier}": f"{count:,}" for tier, count in zip(TIERS, astuple(lookups), strict=True)},
        "hit rate": percent(lookups.primary + lookups.other_gpu, lookups.total),
    }
