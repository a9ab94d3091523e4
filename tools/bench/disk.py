"""Times both sides from a cold disk, under one real limit on RAM.

They run one after the other, since each takes all the RAM that is left.
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import Config, InputError, StrataError, display
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.shm.sizes import size
from strata.tools.bench import compare, disk_process, ram_limit, resources, vram_limit
from strata.tools.bench.disk_process import DECODE_SHARE, Report, Run, Task, within
from strata.tools.bench.peer import (
    Peer,
    PeerTimeoutError,
    cpu_settings,
    expert_bytes,
    gpu_settings,
    require_peer,
)
from strata.tools.bench.peer_messages import Close, Load, Setting, Time
from strata.tools.bench.report import check_writable
from strata.tools.bench.workload import Figure, FreshPrompts, source_ids
from strata.tools.statistics import show_statistics
from strata.tools.tables import percent, print_table
from strata.workers.messages import DiskUse, Statistics

_LAUNCH = "first token, s"
_LEAST_BOUND = 3  # the peer's prompt is not stopped before it has taken so many times as long as Strata's


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    ram: int | None
    vram: int | None
    prompt: int
    decode: int
    depth: int
    first_prompt: int
    repeats: int
    seconds: float
    cores: int | None
    peer: bool
    peer_cache: bool
    peer_library: Path | None
    json: Path | None
    overrides: dict[str, object]


@dataclass
class _Side:
    figures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    unfinished: str | None = None  # a prompt that ran out of time; its figure is more than its speed


def run(options: Options) -> None:
    if options.peer:
        require_peer()
    if options.json:
        check_writable(options.json)
    with display.progress_bars() as progress:
        file = GgufFile(source.resolve(options.model, progress))
    first, *runs = _list_runs(options, file)
    context = max(each.figure.context for each in (first, *runs))
    fixed = {"model.source": str(file.paths[0]), "model.context": context, "job.slots": 1}
    overrides = fixed | {"speculation.drafter": "none", "planner.remember": False} | options.overrides
    device = choose_device(Config.load(None, overrides))
    gpu = device.index if device and device.is_gpu else None
    if options.vram and gpu is None:
        raise InputError("--vram needs a GPU")

    ram_limit.drop_cached_pages(file.paths)
    drive_rate = ram_limit.measure_drive(max(file.paths, key=lambda path: path.stat().st_size))
    with ram_limit.smaller_ram(options.ram), resources.confined(options.cores):
        found = machine.probe()
        drive = f"the drive reads {drive_rate / 1e9:.2f} GB/s" if drive_rate else "no direct reads"
        ram = f"{size(found.available_bytes)} of RAM available"
        setup = f"{compare.hardware(found, gpu)}; {found.usable_cores} cores; {ram}; {drive}"
        print(setup, flush=True)
        with ExitStack() as limits:
            if options.vram and gpu is not None:
                limits.enter_context(vram_limit.smaller_card(gpu, options.vram))
            report = _time_strata(overrides, first.prompt, runs, options.seconds)
        show_statistics(report.statistics)
        _print_disk_use(report, drive_rate)
        sides, runs = {"Strata": _strata_side(report)}, [each.run for each in report.outcomes]
        speeds = sides["Strata"].figures.get(Figure(options.prompt).name)
        least_s = _LEAST_BOUND * options.prompt / statistics.median(speeds) if speeds else 0
        settings = _peer_settings(file, gpu, report.statistics, options) if options.peer else []
        for cpu_layers, alike in itertools.groupby(settings, lambda setting: setting.cpu_layers):
            ram_limit.drop_cached_pages(file.paths)
            load = Load(
                path=str(file.paths[0]),
                gpu=gpu,
                cpu_layers=cpu_layers,
                threads=compare.peer_threads(found, gpu),
                context=context,
                pinned=False,
                cpu_library=str(options.peer_library.resolve()) if options.peer_library else None,
            )
            sides |= _time_peer(load, list(alike), first.prompt, runs, options.seconds, least_s)
    _print_sides(sides)
    if options.json:
        figures = {name: side.figures for name, side in sides.items()}
        unfinished = {name: side.unfinished for name, side in sides.items() if side.unfinished}
        table = {"setup": setup, "figures": figures, "unfinished": unfinished}
        options.json.write_bytes(
            msgspec.json.encode(table | {"strata_statistics": report.statistics}) + b"\n"
        )


def _list_runs(options: Options, file: GgufFile) -> list[Run]:
    """The first request, a decode to warm the caches, the timed decodes, and the timed prompts."""
    first, decodes = (
        Figure(options.first_prompt),
        [Figure(options.depth, options.decode)] * bool(options.decode),
    )
    figures = decodes + [Figure(options.prompt)] * bool(options.prompt)
    prompts = FreshPrompts(source_ids(file, None), [first, *figures], options.repeats + 1)
    order = [(each, False) for each in (first, *decodes)]
    order += [(each, True) for each in figures for _ in range(options.repeats)]
    return [Run(figure, is_timed, prompts.take(figure)) for figure, is_timed in order]


def _time_strata(overrides: dict[str, object], first: list[int], runs: list[Run], seconds: float) -> Report:
    task = Task(
        overrides=overrides, started_at=time.monotonic(), first_prompt=first, runs=runs, seconds=seconds
    )
    command = [sys.executable, "-P", "-m", disk_process.__name__]
    done = subprocess.run(command, input=msgspec.json.encode(task), stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise StrataError(f"Strata's side ended with status {done.returncode}")
    return msgspec.json.decode(done.stdout, type=Report)


def _strata_side(report: Report) -> _Side:
    side = _Side()
    side.figures[_LAUNCH].append(report.launch_s)
    for each in report.outcomes:
        if each.run.is_timed:
            side.figures[each.run.figure.name].append(each.speed)
    return side


def _print_disk_use(report: Report, drive_rate: float | None) -> None:
    rows, timed = [], (each for each in report.outcomes if each.run.is_timed)
    for name, group in itertools.groupby(timed, lambda each: each.run.figure.name):
        outcomes = list(group)
        lookups, read, wait_s, wait_bytes = (
            sum(getattr(each.disk, key) for each in outcomes) for key in DiskUse.__struct_fields__
        )
        rate = wait_bytes / wait_s if wait_s else 0
        share = percent(lookups, sum(each.lookups for each in outcomes))
        cells = (size(read // len(outcomes)), f"{wait_s / len(outcomes):.2f}", f"{rate / 1e9:.2f}")
        rows.append((name, share, *cells, percent(rate, drive_rate or 0)))
    columns = ("Strata", "lookups from disk", "read", "waited, s", "GB/s meanwhile", "of the drive's rate")
    ram = report.statistics.ram
    assert ram
    held = (
        f"Of {size(report.statistics.expert_bytes)} of experts, {size(ram.bytes)} in RAM "
        f"({size(ram.pinned_bytes)} pinned); {ram.reads} reads"
    )
    print_table(columns, rows, held)


def _peer_settings(file: GgufFile, gpu: int | None, strata: Statistics, options: Options) -> list[Setting]:
    """On a GPU it gets as much VRAM for experts as Strata had: as whole layers, and as a cache."""
    if gpu is None:
        return cpu_settings(options.prompt)[:1]
    settings = gpu_settings(file, min(1, strata.cache_bytes / expert_bytes(file).total()), options.prompt)
    if not options.peer_cache:
        return settings[:1]
    if settings[0].cpu_layers == settings[-1].cpu_layers:  # no whole layer fits, so prompts get the cache
        return [*settings[1:2], settings[0], *settings[2:]]
    return settings


def _time_peer(
    load: Load,
    settings: list[Setting],
    first_prompt: list[int],
    runs: list[Run],
    seconds: float,
    least_prompt_s: float,
) -> dict[str, _Side]:
    """The settings share one load. Only the end of its process stops a prompt, so the prompts come last."""
    sides, start = {setting.name: _Side() for setting in settings}, time.perf_counter()
    prompt_s = max(seconds, least_prompt_s)
    with closing(Peer(load, settings[:1])) as peer:
        peer.finish_loading()
        peer.ask(Time(settings[0].name, first_prompt, []))
        sides[settings[0].name].figures[_LAUNCH].append(launch_s := time.perf_counter() - start)
        display.say(f"llama.cpp's first token after {launch_s:.1f} s")
        peer.ask(Close(settings[0].name))
        for setting in reversed(settings):  # the first is the one for long prompts
            side = sides[setting.name]
            own = [each for each in runs if each.figure.decode or setting is settings[0]]
            peer.ask(setting)
            for each in within(seconds, own):
                request = Time(setting.name, each.prompt, each.answer[:-1], DECODE_SHARE * seconds)
                try:
                    reply = peer.ask(request, None if each.figure.decode else prompt_s)
                    speed = (reply.steps or each.figure.prompt) / reply.seconds
                except PeerTimeoutError:
                    speed, side.unfinished = each.figure.prompt / prompt_s, each.figure.name
                display.say(f"{setting.name}: {each.figure.name}: {speed:,.1f} tokens/s")
                if each.is_timed:
                    side.figures[each.figure.name].append(speed)
                if side.unfinished:
                    break
            else:
                peer.ask(Close(setting.name))
    return {f"llama.cpp, mapped: {name}": side for name, side in sides.items()}


def _print_sides(sides: dict[str, _Side]) -> None:
    strata, *peers = sides.values()
    names = list(strata.figures)

    def median(side: _Side, name: str) -> float:
        return statistics.median(side.figures[name])

    def cell(side: _Side, name: str) -> str:
        return f"{'< ' * (side.unfinished == name)}{median(side, name):,.1f}" if name in side.figures else "-"

    def ratio(name: str) -> str:
        power = -1 if name == _LAUNCH else 1
        best = max(
            (side for side in peers if name in side.figures), key=lambda side: median(side, name) ** power
        )
        return (
            f"{'> ' * (best.unfinished == name)}{(median(strata, name) / median(best, name)) ** power:.2f}x"
        )

    rows = [(title, *(cell(side, name) for name in names)) for title, side in sides.items()]
    if peers:
        rows.append(("Strata over the best of these", *map(ratio, names)))
    print_table(("", *names), rows, "From a cold disk; then tokens per second")
