"""What the page's monitor shows. Colours are names from static/style.css."""

import mmap
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from strata.pipeline.engine import Engine
from strata.pipeline.protocols.base import model_name
from strata.workers.messages import Phase, Statistics

_MEMORY_COLORS = {"expert cache": "orange", "trunk": "violet", "KV": "teal", "recurrent state": "yellow"}
_LOCATION_COLORS = {"disk": "grey", "RAM": "pale", "primary": "orange"}


class Share(Struct):
    label: str
    color: str
    value: int = 0


class Work(Struct):
    tokens: int
    seconds: float


class Disk(Struct):
    lookups: int
    bytes: int
    wait_s: float


class CacheMap(Struct):
    layers: int
    experts: int
    holders: list[Share]
    cells: bytes  # [layer * experts + expert]: an index into `holders`


class Snapshot(Struct, kw_only=True):
    model: str
    device: str
    running: int
    waiting: int
    used_kv_pages: int
    kv_pages: int
    # Totals since the start.
    prefill: Work
    decode: Work
    lookups: list[Share]
    disk: Disk
    # In bytes.
    vram: list[Share]
    ram: list[Share]
    cache: CacheMap


def snapshot(engine: Engine) -> Snapshot:
    """Waits for the end of the engine's step."""
    totals, health = engine.statistics(), engine.health()
    on_device = [
        Share(use[0].upper() + use[1:], _MEMORY_COLORS.get(use, "grey"), size)
        for use, size in totals.device_memory.items()
    ]
    on_helpers = Share("Other GPUs", "blue", sum(helper.cache_bytes for helper in totals.helpers))
    on_devices = [*on_device, on_helpers]
    has_gpu = bool(engine.spec.device and engine.spec.device.is_gpu)
    ram = [Share("Experts", "blue", totals.ram.bytes if totals.ram else totals.expert_bytes)]
    ram += [] if has_gpu else on_devices
    rest = _resident_bytes(health.pids.values()) - sum(share.value for share in ram)
    return Snapshot(
        model=model_name(engine.config),
        device=health.description,
        running=totals.running,
        waiting=totals.waiting,
        used_kv_pages=totals.used_pages,
        kv_pages=totals.total_pages,
        prefill=_work(totals.prompt),
        decode=_work(totals.decode),
        lookups=_lookups(totals),
        disk=_disk(totals),
        vram=on_devices if has_gpu else [],
        ram=[*ram, Share("All else", "pale", max(rest, 0))],
        cache=_cache_map(totals),
    )


def _work(phase: Phase) -> Work:
    return Work(phase.tokens, phase.seconds)


def _lookups(totals: Statistics) -> list[Share]:
    lookups = totals.prompt.lookups + totals.decode.lookups
    return [
        Share("Cached on GPU", "orange", lookups.primary),
        Share("Other GPUs", "violet", lookups.other_gpu),
        Share("Fetched to GPU", "teal", lookups.pcie),
        Share("CPU", "blue", lookups.cpu),
    ]


def _disk(totals: Statistics) -> Disk:
    prefill, decode = totals.prompt.disk, totals.decode.disk
    return Disk(
        prefill.lookups + decode.lookups, prefill.bytes + decode.bytes, prefill.wait_s + decode.wait_s
    )


def _cache_map(totals: Statistics) -> CacheMap:
    holders = [
        Share("GPU" if name == "primary" else name, _LOCATION_COLORS.get(name, "violet"))
        for name in totals.location_names
    ]
    return CacheMap(totals.layers, totals.experts, holders, totals.locations)


def _resident_bytes(pids: Iterable[int]) -> int:
    """The workers map the same shared segments, so the largest mapping counts once."""
    private, shared = 0, 0
    for pid in pids:
        _, resident, its_shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        private, shared = private + resident - its_shared, max(shared, its_shared)
    return (private + shared) * mmap.PAGESIZE
