"""`strata inspect lookups`: where a run's experts were computed."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.pipeline import InputError
from strata.shm.sizes import size
from strata.tools.report import read_statistics
from strata.tools.tables import TIERS, percent, print_table
from strata.workers.messages import Statistics

_COLUMNS = ("lookups", *TIERS, "hit rate", "from disk")
_BUSIEST = 20


def show_lookups(report: Path, layer: int | None) -> None:
    statistics = read_statistics(report)
    if not statistics.by_expert:
        raise InputError(f"{report} holds no lookups per expert")
    counts = np.array(statistics.by_expert, np.int64)
    from_disk = np.array(statistics.disk_by_expert or np.zeros(counts.shape[:2]), np.int64)
    counts = np.dstack([counts, from_disk])  # [layer, expert, each tier and then the disk]
    if layer is None:
        _show_layers(counts)
        _show_busiest_experts(counts)
        _show_other_sizes(statistics)
    elif 0 <= layer < len(counts):
        rows = [(expert, *_cells(tiers)) for expert, tiers in enumerate(counts[layer])]
        print_table(("expert", *_COLUMNS), rows, f"Layer {layer}, per expert")
    else:
        raise InputError(f"--layer is {layer}, but the layers are 0 to {len(counts) - 1}")


def _show_layers(counts: NDArray[np.int64]) -> None:
    used = np.count_nonzero(counts[..., :-1].sum(axis=2), axis=1)
    rows: list[tuple[object, ...]] = [
        (layer, *_cells(experts.sum(axis=0)), used[layer]) for layer, experts in enumerate(counts)
    ]
    rows.append(("all", *_cells(counts.sum(axis=(0, 1))), used.sum()))
    print_table(("layer", *_COLUMNS, "experts used"), rows, "Per layer")


def _show_busiest_experts(counts: NDArray[np.int64]) -> None:
    order = np.argsort(-counts[..., :-1].sum(axis=2), axis=None, kind="stable")[:_BUSIEST]
    places = [divmod(int(index), counts.shape[1]) for index in order]
    rows = [(layer, expert, *_cells(counts[layer, expert])) for layer, expert in places]
    print_table(
        ("layer", "expert", *_COLUMNS), rows, "Per expert, the busiest (--layer N lists a whole layer)"
    )


def _show_other_sizes(statistics: Statistics) -> None:
    rows = [
        (percent(other.fraction, 1), size(other.bytes), percent(other.hit_rate, 1))
        for other in statistics.other_sizes or []
    ]
    if rows:
        print_table(("experts cached", "size", "hit rate"), rows, "At other cache sizes")


def _cells(counts: NDArray[np.int64]) -> list[str]:
    """The disk is no tier: it says how an expert reached the tier that computed it."""
    *tiers, from_disk = counts.tolist()
    total, hits = sum(tiers), sum(tiers[:2])
    return [*(f"{count:,}" for count in (total, *tiers)), percent(hits, total), percent(from_disk, total)]
