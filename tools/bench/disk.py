"""Times both sides from a cold disk, under one real limit on RAM.

They run one after the other, since each takes all the RAM that is left.
"""

import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import Config, Engine, InputError, display
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.shm.sizes import size
from strata.tools.bench import compare, ram_limit, resources, vram_limit
from strata.tools.bench.peer import Peer, cpu_settings, expert_bytes, gpu_settings, require_peer
from strata.tools.bench.peer_messages import Load, Setting, Time
from strata.tools.bench.report import check_writable
from strata.tools.bench.workload import Figure, FreshPrompts, source_ids
from strata.tools.statistics import show_statistics
from strata.tools.tables import percent, print_table
from strata.workers.messages import DiskUse, Statistics

_LAUNCH = Figure(150)
_LAUNCH_COLUMN = "first token, s"


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    ram: int | None
    vram: int | None
    prompt: int
    decode: int
    depth: int
    repeats: int
    cores: int | None
    peer: bool
    peer_cache: bool
    peer_library: Path | None
    json: Path | None
    overrides: dict[str, object]


@dataclass
class _Run:
    """One request, with Strata's answer for the peer to read."""

    figure: Figure
    is_timed: bool
    prompt: list[int]
    answer: list[int] = field(default_factory=list)


def run(options: Options) -> None:
    if options.peer:
        require_peer()
    if options.json:
        check_writable(options.json)
    with display.progress_bars() as progress:
        file = GgufFile(source.resolve(options.model, progress))
    runs = _list_runs(options, file)
    context = max(each.figure.context for each in runs)
    fixed = {"model.source": str(file.paths[0]), "model.context": context, "job.slots": 1}
    config = Config.load(
        None, fixed | {"speculation.drafter": "none", "planner.remember": False} | options.overrides
    )
    device = choose_device(config)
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
            sides = {"Strata": (strata := _Strata(config, runs)).figures}
        show_statistics(strata.statistics)
        strata.print_disk_use(drive_rate)
        for setting in _peer_settings(file, gpu, strata.statistics, options) if options.peer else []:
            ram_limit.drop_cached_pages(file.paths)
            load = Load(
                path=str(file.paths[0]),
                gpu=gpu,
                cpu_layers=setting.cpu_layers,
                threads=compare.peer_threads(found, gpu),
                context=context,
                pinned=False,
                cpu_library=str(options.peer_library.resolve()) if options.peer_library else None,
            )
            sides[f"llama.cpp, mapped: {setting.name}"] = _time_peer(load, setting, runs)
    _print_sides(sides)
    if options.json:
        report = {"setup": setup, "figures": sides, "strata_statistics": strata.statistics}
        options.json.write_bytes(msgspec.json.encode(report) + b"\n")


def _list_runs(options: Options, file: GgufFile) -> list[_Run]:
    """The first request, a decode to warm the caches, and then the timed ones."""
    figures = [Figure(options.depth, options.decode)] * bool(options.decode)
    warm_up = list(figures)
    figures += [Figure(options.prompt)] * bool(options.prompt)
    prompts = FreshPrompts(source_ids(file, None), [_LAUNCH, *figures], options.repeats + 1)
    order = [(each, False) for each in (_LAUNCH, *warm_up)] + [
        (each, True) for each in figures
    ] * options.repeats
    return [_Run(figure, is_timed, prompts.take(figure)) for figure, is_timed in order]


class _Strata:
    """Runs the requests, and notes their answers in them."""

    def __init__(self, config: Config, runs: list[_Run]) -> None:
        self.figures: dict[str, list[float]] = {}
        self._disk: dict[str, list[tuple[DiskUse, DiskUse, int]]] = {}  # before, after, and all lookups
        start = time.perf_counter()
        with Engine(config) as engine:
            engine.generate(runs[0].prompt, max_tokens=1)
            self.figures[_LAUNCH_COLUMN] = [time.perf_counter() - start]
            resources.wait_until_loaded(engine)
            loaded_s = time.perf_counter() - start
            display.say(
                f"first token after {self.figures[_LAUNCH_COLUMN][0]:.1f} s, loaded after {loaded_s:.1f} s"
            )
            for each in runs[1:]:
                self._time(engine, each)
            self.statistics = engine.statistics()

    def print_disk_use(self, drive_rate: float | None) -> None:
        rows = []
        for name, uses in self._disk.items():
            lookups, read, wait_s, wait_bytes = (
                sum(getattr(after, key) - getattr(before, key) for before, after, _ in uses)
                for key in DiskUse.__struct_fields__
            )
            rate = wait_bytes / wait_s if wait_s else 0
            share = percent(lookups, sum(total for *_, total in uses))
            cells = (size(read // len(uses)), f"{wait_s / len(uses):.2f}", f"{rate / 1e9:.2f}")
            rows.append((name, share, *cells, percent(rate, drive_rate or 0)))
        columns = (
            "Strata",
            "lookups from disk",
            "read",
            "waited, s",
            "GB/s meanwhile",
            "of the drive's rate",
        )
        ram = self.statistics.ram
        assert ram
        held = (
            f"Of {size(self.statistics.expert_bytes)} of experts, {size(ram.bytes)} in RAM "
            f"({size(ram.pinned_bytes)} pinned); {ram.reads} reads"
        )
        print_table(columns, rows, held)

    def _time(self, engine: Engine, run: _Run) -> None:
        figure, before, start = run.figure, engine.statistics(), time.perf_counter()
        result = engine.generate(run.prompt, max_tokens=figure.decode + 1, ignore_eos=True, temperature=0)
        seconds = result.last_token_s - result.first_token_s if figure.decode else time.perf_counter() - start
        run.answer = result.tokens
        display.say(f"{figure.name}: {figure.timed_tokens / seconds:,.1f} tokens/s")
        if run.is_timed:
            self.figures.setdefault(figure.name, []).append(figure.timed_tokens / seconds)
            old, new = (
                each.decode if figure.decode else each.prompt for each in (before, engine.statistics())
            )
            lookups = new.lookups.total - old.lookups.total
            self._disk.setdefault(figure.name, []).append((old.disk, new.disk, lookups))


def _peer_settings(file: GgufFile, gpu: int | None, strata: Statistics, options: Options) -> list[Setting]:
    """On a GPU it gets as much VRAM for experts as Strata had: as whole layers, and as a cache."""
    if gpu is None:
        return cpu_settings(options.prompt)[:1]
    settings = gpu_settings(file, min(1, strata.cache_bytes / expert_bytes(file).total()), options.prompt)
    return settings[:1] + settings[1:2] * options.peer_cache


def _time_peer(load: Load, setting: Setting, runs: list[_Run]) -> dict[str, list[float]]:
    display.say(f"llama.cpp with {setting.name}")
    start = time.perf_counter()
    with closing(Peer(load, [setting])) as peer:
        peer.finish_loading()
        peer.ask(Time(setting.name, runs[0].prompt, []))
        figures = {_LAUNCH_COLUMN: [time.perf_counter() - start]}
        display.say(f"first token after {figures[_LAUNCH_COLUMN][0]:.1f} s")
        for each in runs[1:]:
            seconds = peer.ask(Time(setting.name, each.prompt, each.answer[:-1])).seconds
            display.say(f"{each.figure.name}: {each.figure.timed_tokens / seconds:,.1f} tokens/s")
            if each.is_timed:
                figures.setdefault(each.figure.name, []).append(each.figure.timed_tokens / seconds)
    return figures


def _print_sides(sides: dict[str, dict[str, list[float]]]) -> None:
    medians = {
        side: {name: statistics.median(values) for name, values in figures.items()}
        for side, figures in sides.items()
    }
    rows = [(side, *(f"{value:,.1f}" for value in figures.values())) for side, figures in medians.items()]
    strata, *peers = medians.values()
    if peers:
        ratios = [
            min(peer[name] / value if name == _LAUNCH_COLUMN else value / peer[name] for peer in peers)
            for name, value in strata.items()
        ]
        rows.append(("Strata over the best of these", *(f"{ratio:.2f}x" for ratio in ratios)))
    print_table(("", *strata), rows, "From a cold disk; then tokens per second")
