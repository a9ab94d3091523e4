"""Times Strata and llama.cpp in turns, so that whatever else the machine does falls on both."""

import os
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from strata.model import source
from strata.model.gguf_file import GgufFile
from strata.pipeline import display, machine
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.resolve import choose_device
from strata.shm.errors import InputError, StrataError
from strata.tools.bench import resources
from strata.tools.bench.peer import Peer, cpu_settings, gpu_settings, require_peer
from strata.tools.bench.peer_messages import Close, Load, Time, TimeTogether
from strata.tools.bench.report import Report, Side
from strata.tools.bench.workload import Figure, FreshPrompts, source_ids
from strata.workers.specs import DeviceSpec

_CPU_PROMPTS, _GPU_PROMPTS = (150, 512), (150, 512, 4096)
_SETTLE_S = 0.1  # for the last side's threads to stop spinning


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    prompts: list[int] | None
    decode: int
    depth: int
    repeats: int
    vram_share: float
    requests: int = 1
    cores: int | None = None
    text: Path | None = None
    peer: bool = True
    peer_threads: int | None = None
    overrides: dict[str, object] = field(default_factory=dict)


def run(options: Options) -> Report:
    if options.peer:
        require_peer()
    with resources.confined(options.cores), ExitStack() as running:
        return _Comparison(options, running).run()


class _Comparison:
    def __init__(self, options: Options, running: ExitStack) -> None:
        self._options = options
        self._machine = machine.probe()
        base = _base_config(options)
        self._device = choose_device(base)
        self._gpu = self._device.index if self._device and self._device.backend == "cuda" else None
        self._hardware = self._machine.cpu
        if self._gpu is not None:
            self._hardware = f"{machine.find_gpus()[self._gpu].name}; {self._hardware}"

        usual_sizes = _CPU_PROMPTS if self._gpu is None else _GPU_PROMPTS
        sizes = options.prompts or (usual_sizes if options.requests == 1 else ())
        self._figures = [Figure(options.depth, options.decode)] if options.decode else []
        self._figures += map(Figure, dict.fromkeys(sizes))
        if not self._figures:
            raise InputError("with --decode 0 and several requests, name a --prompt size")
        with display.progress_bars() as progress:
            self._file = GgufFile(source.resolve(options.model, progress))
        ids, count = source_ids(self._file, options.text), options.requests
        stretches = [
            ids[len(ids) * index // count : len(ids) * (index + 1) // count] for index in range(count)
        ]
        self._prompts = [FreshPrompts(stretch, self._figures, options.repeats + 1) for stretch in stretches]
        config = self._complete(base, self._device)

        # The peers load while Strata does.
        self._peers = self._start_peers(running) if options.peer else []
        self._engine = running.enter_context(Engine(config))
        versions = [peer.finish_loading() for peer in self._peers]
        self._peer_setup = f"{versions[0]}, {self._peer_threads()} threads" if versions else None
        self._strata = Side(name="Strata")
        self._sides = {
            s.name: Side(name=f"llama.cpp: {s.name}") for peer in self._peers for s in peer.settings
        }

    def run(self) -> Report:
        display.say("warming up")
        self._round(record=False)
        warm_lookups = self._decode_lookups()
        for number in range(self._options.repeats):
            display.say(f"round {number + 1} of {self._options.repeats}")
            self._round(record=True)

        health = self._engine.health()
        pids = {"supervisor": os.getpid(), **health.pids}
        report = Report(
            model=str(self._file.paths[0]),
            file_bytes=sum(path.stat().st_size for path in self._file.paths),
            hardware=self._hardware,
            cores=self._machine.usable_cores,
            vram_share=self._options.vram_share if self._device else None,
            requests=self._options.requests,
            decode_tokens=self._options.decode,
            decode_depth=self._options.depth,
            strata=self._strata,
            strata_setup=health.description,
            strata_ram_bytes={name: resources.proportional_bytes(pid) for name, pid in pids.items()},
            strata_decode_lookups=[n - w for n, w in zip(self._decode_lookups(), warm_lookups, strict=True)],
            strata_statistics=self._engine.statistics(),
            peer_setup=self._peer_setup,
            peers=list(self._sides.values()),
        )
        if self._gpu is not None:
            self._measure_vram_by_closing()
        return report

    def _round(self, record: bool) -> None:
        for figure in self._figures:
            prompts = [source.take(figure) for source in self._prompts[: None if figure.decode else 1]]
            strata_rate, continuations = self._time_strata(figure, prompts)
            rates = [(self._strata, strata_rate)]
            for peer in self._peers:
                for setting in peer.settings:
                    if setting.decodes or not figure.decode:
                        time.sleep(_SETTLE_S)
                        if len(prompts) == 1:
                            reply = peer.ask(Time(setting.name, prompts[0], continuations[0]))
                        else:
                            reply = peer.ask(TimeTogether(setting.name, prompts, continuations))
                        rates.append(
                            (self._sides[setting.name], len(prompts) * figure.timed_tokens / reply.seconds)
                        )
            if record:
                for side, rate in rates:
                    side.rates.setdefault(figure.name, []).append(rate)

    def _time_strata(self, figure: Figure, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
        """Tokens per second, and the tokens that the decode steps read."""
        decoded_before = self._engine.statistics().decode.tokens
        time.sleep(_SETTLE_S)
        start = time.perf_counter()
        futures = [
            self._engine.submit(prompt, max_tokens=figure.decode + 1, ignore_eos=True) for prompt in prompts
        ]
        results = [future.result() for future in futures]
        seconds, tokens = time.perf_counter() - start, figure.prompt
        if any(len(result.tokens) != figure.decode + 1 for result in results):
            raise StrataError(f"an answer ended before its {figure.decode + 1} tokens")
        if figure.decode:  # from when the last prompt has been read
            seconds = max(r.last_token_s for r in results) - max(r.first_token_s for r in results)
            tokens = self._engine.statistics().decode.tokens - decoded_before
        return tokens / seconds, [result.tokens[:-1] for result in results]

    def _decode_lookups(self) -> tuple[int, ...]:
        return msgspec.structs.astuple(self._engine.statistics().decode.lookups)

    def _measure_vram_by_closing(self) -> None:
        self._strata.vram_bytes = resources.vram_freed_by(self._engine.close)
        for peer in self._peers:
            own = {s.name: resources.vram_freed_by(partial(peer.ask, Close(s.name))) for s in peer.settings}
            shared = resources.vram_freed_by(peer.close)  # the weights, and CUDA's own
            for name, size in own.items():
                self._sides[name].vram_bytes = None if size is None or shared is None else size + shared

    def _complete(self, base: Config, device: DeviceSpec | None) -> Config:
        needed = self._options.requests * max(figure.context for figure in self._figures)
        context = needed if base.model.context == "auto" else base.model.context
        if context < needed:
            raise InputError(f"model.context is {context}, and the benchmark needs {needed}")
        overrides: dict[str, object] = {"model.source": str(self._file.paths[0]), "model.context": context}
        if device:
            overrides["device.0.index"] = device.index
            overrides["device.0.expert_cache"] = f"{100 * self._options.vram_share:f}%"
        return Config.load(base, overrides)

    def _start_peers(self, running: ExitStack) -> list[Peer]:
        longest = max(figure.prompt for figure in self._figures)
        if self._gpu is None:
            settings = cpu_settings(longest)
        else:
            settings = gpu_settings(self._file, self._options.vram_share, longest)
        settings = [
            msgspec.structs.replace(setting, sequences=self._options.requests) for setting in settings
        ]
        peers = []
        for cpu_layers in dict.fromkeys(setting.cpu_layers for setting in settings):
            load = Load(
                path=str(self._file.paths[0]),
                gpu=self._gpu,
                cpu_layers=cpu_layers,
                threads=self._peer_threads(),
                context=max(figure.context for figure in self._figures),
            )
            peer = Peer(load, [setting for setting in settings if setting.cpu_layers == cpu_layers])
            peers.append(running.enter_context(closing(peer)))
        return peers

    def _peer_threads(self) -> int:
        cores = self._machine.usable_cores
        # Where cores are plenty, one left to the GPU's driver keeps it from stalling the others' barriers.
        return self._options.peer_threads or (cores - 1 if self._gpu is not None and cores > 8 else cores)


def _base_config(options: Options) -> Config:
    """A slot a request and no speculation, as the peer runs, unless the overrides say otherwise."""
    config = Config.load(
        None, {"job.slots": options.requests, "speculation.drafter": "none", **options.overrides}
    )
    if config.model.source is not None:
        raise InputError("both sides read MODEL, so model.source cannot be set")
    if any(device.expert_cache != "auto" for device in config.device or []):
        raise InputError("use --vram-share in place of expert_cache, so that both sides get the same")
    return config
