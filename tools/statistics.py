"""The table of `--stats`."""

from collections import Counter

from msgspec.structs import astuple

from strata.shm.sizes import size
from strata.tools.tables import TIERS, percent, print_table
from strata.workers.messages import Drafts, Phase, Statistics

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
    ram, has_device = statistics.ram, "primary" in statistics.location_names
    if ram and ram.bytes < statistics.expert_bytes and not has_device:
        title = f"{statistics.device}: {size(ram.bytes)} of {size(statistics.expert_bytes)} of experts in RAM"
    rows = [(name, prompt[name], decode[name]) for name in prompt]
    if statistics.prompt.disk.bytes or statistics.decode.disk.bytes:
        prompt, decode = _disk_column(statistics.prompt), _disk_column(statistics.decode)
        rows += [(name, prompt[name], decode[name]) for name in prompt]
    drafts = statistics.drafts
    rows += [
        ("drafts offered", "", f"{drafts.offered:,}"),
        ("drafts accepted", "", f"{drafts.accepted:,}"),
        *((f"windows of {label} rows", "", f"{count:,}") for label, count in _windows(drafts).items()),
    ]
    print_table(("", "prompt", "decode"), rows, title, stderr=True)
    if ram:
        sizes = {
            "for experts": ram.bytes,
            "pinned": ram.pinned_bytes,
            "loaded in the background": ram.loaded_bytes,
            "fetched through the bounce buffer": ram.bounced_bytes,
            "written back by the GPU": ram.written_back_bytes,
        }
        lines = [(name, size(count)) for name, count in sizes.items() if count]
        print_table(("", ""), [*lines, ("reads", ram.reads)], "RAM", stderr=True)
    if statistics.helpers:
        helpers = [
            (
                each.worker,
                size(each.cache_bytes),
                f"{each.lookups:,}",
                size(each.filled_bytes),
                f"{each.seconds:.2f}",
            )
            for each in statistics.helpers
        ]
        print_table(("", "cache", "lookups", "taken in", "busy, s"), helpers, "Other devices", stderr=True)


def _windows(drafts: Drafts) -> Counter[str]:
    """Decode rounds by size, in ranges that double."""
    rounds = Counter[str]()
    for rows, count in sorted(drafts.windows.items()):
        top = 1 << (rows - 1).bit_length()
        rounds[str(rows) if rows <= 4 else f"{top // 2 + 1}-{top}"] += count
    return rounds


def _disk_column(phase: Phase) -> dict[str, str]:
    disk = phase.disk
    return {
        "lookups read from disk": percent(disk.lookups, phase.lookups.total),
        "  bytes": size(disk.bytes),
        "  ms waited per round": f"{1000 * disk.wait_s / phase.rounds:.3f}" if phase.rounds else "-",
        "  GB/s meanwhile": f"{disk.wait_bytes / disk.wait_s / 1e9:.2f}" if disk.wait_s else "-",
    }


def _column(phase: Phase) -> dict[str, str]:
    def per_round(milliseconds: float) -> str:
        return f"{milliseconds / phase.rounds:.3f}" if phase.rounds else "-"

    lookups = phase.lookups
    return {
        "tokens/s": f"{phase.tokens / phase.seconds:,.1f}" if phase.seconds else "-",
        "tokens": f"{phase.tokens:,}",
        "rounds": f"{phase.rounds:,}",
        "tokens per round": f"{phase.tokens / phase.rounds:.2f}" if phase.rounds else "-",
        "ms per round": per_round(phase.seconds * 1000),
        **{f"  {label}": per_round(phase.milliseconds.get(name, 0.0)) for name, label in _TIMINGS.items()},
        "lookups": f"{lookups.total:,}",
        **{f"  {tier}": f"{count:,}" for tier, count in zip(TIERS, astuple(lookups), strict=True)},
        "bytes fetched": size(phase.fetched_bytes),
        "experts fetched ahead": f"{phase.fetched_ahead:,}",
        "  used": percent(phase.used_ahead, phase.fetched_ahead),
        "hit rate": percent(lookups.primary + lookups.other_gpu, lookups.total),
    }
