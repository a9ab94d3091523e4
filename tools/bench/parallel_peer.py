"""llama.cpp for a batch job: it finds its best setting and number of parallel sequences in short trials."""

from collections.abc import Iterable

from msgspec.structs import replace

from strata.model.gguf.reader import GgufFile
from strata.pipeline.display import say
from strata.pipeline.launch import machine
from strata.tools.bench.compare import peer_threads
from strata.tools.bench.peer import Peer, gpu_settings
from strata.tools.bench.peer_messages import Close, Load, Setting, TimeBatch

Tokens = list[list[int]]

_MOST_SEQUENCES = 256  # llama.cpp's own limit
_CPU_SETTING = Setting(name="ubatch 512", ubatch=512, flash_attention=True, sequences=32, unified=True)
_CPU_CHANGES = ({"flash_attention": False}, {"unified": False}, {"sequences": 64}, {"sequences": 16})
_GPU_UBATCH = 4096
_CPU_TRIAL_PROMPTS, _GPU_TRIAL_TOKENS = 64, 512


class ParallelPeer:
    def __init__(self, file: GgufFile, gpu: int | None, vram_share: float, context: int) -> None:
        """It loads in the background, once for each way to place the experts."""
        self._on_gpu = gpu is not None
        self._settings = [_CPU_SETTING]
        if self._on_gpu:
            placements = gpu_settings(file, vram_share, _GPU_UBATCH)
            self._settings = [replace(each, sequences=_MOST_SEQUENCES, unified=True) for each in placements]
        self._best, self._version = self._settings[0], ""
        threads, path = peer_threads(machine.probe(), gpu), str(file.paths[0])
        self._peers = {
            layers: Peer(Load(path=path, gpu=gpu, cpu_layers=layers, threads=threads, context=context), [])
            for layers in {setting.cpu_layers for setting in self._settings}
        }

    @property
    def description(self) -> str:
        return f"{self._version}, {_describe(self._best)}"

    def finish_loading(self) -> None:
        for peer in self._peers.values():
            self._version = peer.finish_loading()

    def choose_setting(self, prompts: Tokens, completions: Tokens) -> None:
        """Takes the best placement, then changes one thing at a time and keeps what helps."""
        rates: dict[Setting, float] = {}

        def try_each(settings: Iterable[Setting]) -> None:
            for setting in (replace(each, sequences=min(each.sequences, len(prompts))) for each in settings):
                if setting not in rates:
                    rates[setting] = self._trial(setting, prompts, completions)
                    say(f"llama.cpp: {rates[setting]:,.0f} tokens/s with {_describe(setting)}")
            self._best = max(rates, key=rates.__getitem__)

        try_each(self._settings)
        for change in [{"unified": False}] if self._on_gpu else _CPU_CHANGES:
            try_each([replace(self._best, **change)])
        while (
            self._on_gpu
            and (fewer := replace(self._best, sequences=max(self._best.sequences // 4, 1))) not in rates
        ):
            try_each([fewer])
        self._peers[self._best.cpu_layers].ask(self._best)

    def time(self, prompts: Tokens, completions: Tokens) -> float:
        return (
            self._peers[self._best.cpu_layers].ask(TimeBatch(self._best.name, prompts, completions)).seconds
        )

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def _trial(self, setting: Setting, prompts: Tokens, completions: Tokens) -> float:
        """Tokens a second. On a GPU it only decodes, since prefill does not depend on the sequences."""
        if self._on_gpu:
            texts = prompts[: setting.sequences]
            steps = _GPU_TRIAL_TOKENS // len(texts)
            prompts, completions = (
                [text[:1] for text in texts],
                [text[1 : 1 + steps] or text for text in texts],
            )
        else:
            prompts, completions = prompts[:_CPU_TRIAL_PROMPTS], completions[:_CPU_TRIAL_PROMPTS]
        peer = self._peers[setting.cpu_layers]
        peer.ask(setting)
        peer.ask(TimeBatch(setting.name, [each[:1] for each in prompts], [each[:1] for each in completions]))
        seconds = peer.ask(TimeBatch(setting.name, prompts, completions)).seconds
        peer.ask(Close(setting.name))
        return sum(map(len, completions)) / seconds


def _describe(setting: Setting) -> str:
    flash = {None: "", True: ", flash attention on", False: ", flash attention off"}[setting.flash_attention]
    cache = "one KV cache" if setting.unified else "a KV cache each"
    return f"{setting.name}, {setting.sequences} sequences, {cache}{flash}"
