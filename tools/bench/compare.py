"""Sets Strata and llama.cpp up on the same file, token ids, cores and VRAM, and reports their rounds."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import display
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.pipeline.launch.gpus import find_gpus
from strata.shm.errors import InputError
from strata.tools.bench import resources, vram_limit
from strata.tools.bench.peer import (
    Peer,
    PeerPool,
    cpu_settings,
    expert_bytes,
    gpu_settings,
    layer_count,
    require_peer,
)
from strata.tools.bench.peer_messages import Close, Load, Setting
from strata.tools.bench.report import Report
from strata.tools.bench.rounds import Rounds
from strata.tools.bench.workload import Figure, FreshPrompts, source_ids

_CPU_PROMPTS, _GPU_PROMPTS = (150, 512), (150, 512, 4096)


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    prompts: list[int] | None  # None: the usual sizes
    decode: int
    depth: int
    repeats: int
    vram_share: float = 0.25
    vram_total: int | None = None  # in place of the share
    requests: int = 1
    cores: int | None = None
    text: Path | None = None
    peer: bool = True
    peer_threads: int | None = None
    peer_library: Path | None = None  # another build of its libggml-cpu.so
    peer_layers: bool = True  # whether it also tries whole layers on the GPU where it could have a cache
    one_text: bool = False  # whether each round of decode goes on from the one before
    overrides: dict[str, object] = field(default_factory=dict)


def run(options: Options, pool: PeerPool | None = None) -> Report:
    """The peers in a `pool` stay loaded, which leaves their VRAM unmeasured unless there is a total."""
    if options.peer:
        require_peer()
    with resources.confined(options.cores), ExitStack() as running:
        return _Comparison(options, running, pool).run()


def hardware(found: machine.Machine, gpu: int | None) -> str:
    return found.cpu if gpu is None else f"{find_gpus()[gpu].name}; {found.cpu}"


def peer_threads(found: machine.Machine, gpu: int | None) -> int:
    # Where cores are plenty, one left to the GPU's driver keeps it from stalling the others' barriers.
    return found.usable_cores - (gpu is not None and found.usable_cores > 8)


class _Comparison:
    def __init__(self, options: Options, running: ExitStack, pool: PeerPool | None) -> None:
        self._options, self._running, self._keeps_peers = options, running, pool is not None
        self._pool = pool or running.enter_context(closing(PeerPool()))
        self._machine = machine.probe()
        base = _base_config(options)
        self._device = choose_device(base)
        self._gpu = self._device.index if self._device and self._device.is_gpu else None
        if options.vram_total and (self._gpu is None or options.requests > 1):
            raise InputError("--vram needs a GPU, and goes with one request only")
        self._hardware = hardware(self._machine, self._gpu)
        self._threads = options.peer_threads or peer_threads(self._machine, self._gpu)
        self._version = ""

        sizes = options.prompts
        if sizes is None:
            sizes = list(_CPU_PROMPTS if self._gpu is None else _GPU_PROMPTS) if options.requests == 1 else []
        turns = options.repeats + 1 if options.one_text else 1
        self._figures = [Figure(options.depth, options.decode, turns)] if options.decode else []
        self._figures += map(Figure, dict.fromkeys(sizes))
        if not self._figures:
            raise InputError("with --decode 0 and several requests, name a --prompt size")
        self._longest = max(figure.prompt for figure in self._figures)
        with display.progress_bars() as progress:
            self._file = GgufFile(source.resolve(options.model, progress))
        self._ids = ids = source_ids(self._file, options.text)
        count, rounds = options.requests, (options.repeats + 1) * (2 if options.vram_total else 1)
        stretches = [ids[len(ids) * n // count : len(ids) * (n + 1) // count] for n in range(count)]
        self._prompts = [FreshPrompts(stretch, self._figures, rounds) for stretch in stretches]
        self._config = self._complete(base)

    def run(self) -> Report:
        options = self._options
        if options.vram_total and self._gpu is not None:
            engine, rounds = self._within_total(self._gpu, options.vram_total)
            peers = []
        else:
            peers = self._start_peers(self._share_settings() if options.peer else [])  # they load meanwhile
            engine, rounds = self._start_strata()
            self._time(rounds, peers)

        health = engine.health()
        pids = {"supervisor": os.getpid(), **health.pids}
        report = Report(
            model=str(self._file.paths[0]),
            file_bytes=sum(path.stat().st_size for path in self._file.paths),
            hardware=self._hardware,
            cores=self._machine.usable_cores,
            vram_share=options.vram_share if self._device and not options.vram_total else None,
            vram_total=options.vram_total,
            requests=options.requests,
            decode_tokens=options.decode,
            decode_depth=options.depth,
            strata=rounds.strata,
            strata_setup=health.description,
            strata_ram_bytes={name: resources.proportional_bytes(pid) for name, pid in pids.items()},
            strata_decode_lookups=rounds.decode_lookups,
            strata_prompt_traffic=rounds.prompt_traffic,
            strata_statistics=engine.statistics(),
            peer_setup=f"{self._version}, {self._threads} threads" if options.peer else None,
            peers=list(rounds.peer_sides.values()),
        )
        if self._gpu is not None:
            rounds.strata.vram_bytes = resources.vram_freed_by(engine.close)
            for peer in [] if self._keeps_peers else peers:
                _measure_vram_by_closing(peer, rounds)
        return report

    def _within_total(self, gpu: int, total: int) -> tuple[Engine, Rounds]:
        """The peer's two loads come one after the other, as each takes the RAM of all experts."""
        self._pool.close()
        peer, loaded_bytes, idle_bytes = None, 0, vram_limit.used_vram()
        if self._options.peer:
            (peer,) = self._pool.take({self._load(layer_count(self._file), announces=True): []})
            peer.wait_for_buffers()
            loaded_bytes = vram_limit.used_vram() - idle_bytes
        with vram_limit.smaller_card(gpu, total):
            engine, rounds = self._start_strata()
        if peer is None:
            self._time(rounds, [])
            return engine, rounds

        self._version = peer.finish_loading()
        display.say("fitting llama.cpp into the VRAM")
        fit = vram_limit.PeerFit(peer, self._file, self._ids, total, loaded_bytes)
        settings = fit.for_decode(self._options.depth) if self._options.decode else []
        cached, layers = fit.for_prompts(self._longest)
        peer.settings = settings + [cached] * any(not figure.decode for figure in self._figures)
        for setting in peer.settings:
            peer.ask(setting)
        rounds.run([peer], self._options.repeats, prunes=True)
        _measure_vram_by_closing(peer, rounds)
        holds_experts = layers.cpu_layers <= max(expert_bytes(self._file), default=0)
        if self._options.peer_layers or (holds_experts and not cached.cache_bytes):
            peers = self._start_peers([layers])
            self._time(rounds, peers)
            _measure_vram_by_closing(peers[0], rounds)
        return engine, rounds

    def _start_strata(self) -> tuple[Engine, Rounds]:
        engine = self._running.enter_context(Engine(self._config))
        resources.wait_until_loaded(engine)
        return engine, Rounds(engine, self._figures, self._prompts)

    def _time(self, rounds: Rounds, peers: list[Peer]) -> None:
        for peer in peers:
            self._version = peer.finish_loading()
        rounds.run(peers, self._options.repeats, prunes=self._gpu is not None)

    def _complete(self, base: Config) -> Config:
        needed = self._options.requests * max(figure.context for figure in self._figures)
        context = needed if base.model.context == "auto" else base.model.context
        if context < needed:
            raise InputError(f"model.context is {context}, and the benchmark needs {needed}")
        overrides: dict[str, object] = {"model.source": str(self._file.paths[0]), "model.context": context}
        if self._device:
            overrides["device.0.index"] = self._device.index
        if self._device and not self._options.vram_total:
            overrides["device.0.expert_cache"] = f"{100 * self._options.vram_share:f}%"
        return Config.load(base, overrides)

    def _share_settings(self) -> list[Setting]:
        if self._gpu is None:
            return cpu_settings(self._longest)
        settings = gpu_settings(self._file, self._options.vram_share, self._longest)
        return settings if self._options.peer_layers else settings[1:] or settings

    def _start_peers(self, settings: list[Setting]) -> list[Peer]:
        wanted: dict[Load, list[Setting]] = {}
        for setting in settings:
            setting = msgspec.structs.replace(setting, sequences=self._options.requests)
            wanted.setdefault(self._load(setting.cpu_layers), []).append(setting)
        return self._pool.take(wanted)

    def _load(self, cpu_layers: int, announces: bool = False) -> Load:
        return Load(
            path=str(self._file.paths[0]),
            gpu=self._gpu,
            cpu_layers=cpu_layers,
            threads=self._threads,
            context=max(figure.context for figure in self._figures),
            cpu_library=str(library.resolve()) if (library := self._options.peer_library) else None,
            announces=announces,
        )


def _measure_vram_by_closing(peer: Peer, rounds: Rounds) -> None:
    own = {s.name: resources.vram_freed_by(partial(peer.ask, Close(s.name))) for s in peer.settings}
    shared = resources.vram_freed_by(peer.close)  # the weights, and CUDA's own
    for name, size in own.items():
        if name in rounds.peer_sides and size is not None and shared is not None:
            rounds.peer_sides[name].vram_bytes = size + shared


def _base_config(options: Options) -> Config:
    """Runs as the peer does, unless the overrides say otherwise."""
    like_peer = {"job.slots": options.requests, "speculation.drafter": "none", "planner.remember": False}
    config = Config.load(None, like_peer | {"sampling.temperature": 0} | options.overrides)
    if config.model.source is not None:
        raise InputError("both sides read MODEL, so model.source cannot be set")
    if len(config.device or []) > 1:
        raise InputError("both sides get one device, so no second can be set")
    if any(device.expert_cache != "auto" for device in config.device or []):
        raise InputError(
            "use --vram-share or --vram in place of expert_cache, so that both sides get the same"
        )
    return config
