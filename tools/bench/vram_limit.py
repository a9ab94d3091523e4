"""Holds both sides to a total of VRAM, on a card that has more."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.pipeline.config import Device
from strata.shm.errors import InputError, StrataError
from strata.shm.sizes import size
from strata.tools.bench import resources
from strata.tools.bench.peer import SHORT_PROMPT, Peer, expert_bytes, gpu_settings, layer_count
from strata.tools.bench.peer_messages import Close, Setting, Time

_CPU_SHARES = (0.0, 0.3, 0.6)
_DECODE_UBATCH, _LARGEST_UBATCH = 512, 4096
_SLACK_BYTES = 48 << 20  # allocations are rounded up, and a few come only after many steps


def parse_total(text: str, option: str = "--vram") -> int:
    try:
        total, _ = Device(expert_cache=text).cache_size()
    except InputError:
        total = None
    if not total:
        raise InputError(f'{option} must be a size such as 12GB, not "{text}"')
    return total


@contextmanager
def smaller_card(gpu: int, total: int) -> Iterator[None]:
    """Takes all of a GPU's free memory but `total`. An engine that starts meanwhile sizes itself to that."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, context, ballast = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    free, whole = ctypes.c_size_t(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise StrataError(f"cannot limit the VRAM: {name} failed with status {status}")

    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), gpu)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(whole))
        if free.value <= total:
            raise InputError(f"--vram is {size(total)}, but the GPU has only {size(free.value)} free")
        call("cuMemAlloc_v2", ctypes.byref(ballast), ctypes.c_size_t(free.value - total))
        yield
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(device)  # frees the ballast too


def used_vram() -> int:
    if (used := resources.used_vram()) is None:
        raise InputError("--vram needs nvidia-smi, to measure what each side holds")
    return used


class PeerFit:
    """Finds how many experts llama.cpp can hold within the total, by measuring all else that it holds.

    The peer has every expert in RAM, and holds `loaded_bytes` so far. Nothing else may allocate meanwhile.
    """

    def __init__(self, peer: Peer, file: GgufFile, ids: Sequence[int], total: int, loaded_bytes: int) -> None:
        self._peer, self._file, self._ids, self._total = peer, file, ids, total
        self._others = used_vram() - loaded_bytes
        self._layers, self._expert_bytes = layer_count(file), expert_bytes(file).total()
        used, count = (file.metadata[f"{file.architecture}.expert_{key}"] for key in ("used_count", "count"))
        self._least_cache = min(self._expert_bytes, 2 * self._expert_bytes * used // count)

    def for_decode(self, depth: int) -> list[Setting]:
        """Its default ubatch leaves more room for the cache than the one for long prompts."""
        spare = self._spare(_DECODE_UBATCH, depth)
        if spare < 0:
            raise InputError(f"llama.cpp needs {size(self._total - spare)} of VRAM without any experts")
        settings = [self._cached(_DECODE_UBATCH, spare, share) for share in _CPU_SHARES]
        useful = settings if settings[0].cache_bytes else settings[:1]
        return [
            msgspec.structs.replace(
                setting, longest_prompt=SHORT_PROMPT if setting.cpu_share else setting.ubatch
            )
            for setting in useful
        ]

    def for_prompts(self, longest: int) -> tuple[Setting, Setting]:
        """With the largest ubatch that fits: an expert cache, and whole layers, which need another load."""
        ubatch = min(max(longest, 512), _LARGEST_UBATCH)
        while (spare := self._spare(ubatch, longest)) < 0:
            if ubatch <= _DECODE_UBATCH:
                raise InputError(f"llama.cpp needs {size(self._total - spare)} of VRAM without any experts")
            ubatch //= 2
        layers = gpu_settings(self._file, min(1, spare / self._expert_bytes), longest)[0]
        cached = self._cached(ubatch, spare, 0.0)  # it must decode too, as only decode fills the cache
        cached = msgspec.structs.replace(cached, name=f"{cached.name}, for prompts")
        return cached, msgspec.structs.replace(layers, ubatch=ubatch)

    def _spare(self, ubatch: int, tokens: int) -> int:
        probe = Setting(name="probe", cpu_layers=self._layers, ubatch=ubatch, cache_bytes=self._least_cache)
        self._peer.ask(probe)
        # Some buffers come only with their first use, and a CUDA graph with the third step.
        self._peer.ask(Time(probe.name, list(self._ids[: max(1, tokens - 2)]), list(self._ids[:3])))
        held = used_vram() - self._others
        self._peer.ask(Close(probe.name))
        return self._total - (held - probe.cache_bytes) - _SLACK_BYTES

    def _cached(self, ubatch: int, spare: int, cpu_share: float) -> Setting:
        cache_bytes = min(spare, self._expert_bytes) if spare >= self._least_cache else 0
        return Setting(
            name=f"expert cache of {size(cache_bytes)}, CPU share {cpu_share:g}, ubatch {ubatch}",
            cpu_layers=self._layers,
            ubatch=ubatch,
            cache_bytes=cache_bytes,
            cpu_share=cpu_share,
        )
