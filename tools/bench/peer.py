"""llama.cpp as the peer: the settings that it may choose from, and the processes that run them."""

import contextlib
import importlib.util
import itertools
import os
import select
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.shm.errors import InputError, StrataError
from strata.tools.bench.peer_messages import Load, Reply, Request, Setting

_PATIENCE_S = 1800
_CPU_SHARES = (0.0, 0.3)  # of its cache's misses
_LOG_LINES = 8
SHORT_PROMPT = 31  # a longer batch has all its experts computed on the GPU, whatever the CPU share


class PeerTimeoutError(StrataError):
    """The peer is still at work, and can only be closed."""


def require_peer(optional: bool = True) -> None:
    if importlib.util.find_spec("llama_cpp") is None:
        advice = "add this package's bench extra" + ", or use --no-peer" * optional
        raise InputError(f"llama-cpp-python is not installed: {advice}")


def cpu_settings(longest_prompt: int) -> list[Setting]:
    large = min(max(longest_prompt, 512), 2048)
    return [
        Setting(
            name=f"ubatch {ubatch}, flash attention {'on' if flash else 'off'}",
            ubatch=ubatch,
            flash_attention=flash,
            decodes=ubatch == large,
        )
        for ubatch in (large, 128)
        for flash in (True, False)
    ]


def expert_bytes(file: GgufFile) -> Counter[int]:
    """By layer. The peer does not load an MTP layer."""
    layer_bytes = Counter[int]()
    for tensor in file.tensors.values():
        if "_exps." in tensor.name:
            layer_bytes[int(tensor.name.split(".")[1])] += tensor.nbytes
    if file.metadata.get(f"{file.architecture}.nextn_predict_layers"):
        del layer_bytes[file.metadata[f"{file.architecture}.block_count"] - 1]
    return layer_bytes


def layer_count(file: GgufFile) -> int:
    """Those that the peer loads, with any dense ones."""
    return max(expert_bytes(file), default=-1) + 1


def gpu_settings(file: GgufFile, vram_share: float, longest_prompt: int) -> list[Setting]:
    """Its two ways to spend the VRAM: on an expert cache, or on all the experts of the last layers."""
    ubatch = min(max(longest_prompt, 512), 4096)
    layer_bytes = expert_bytes(file)
    layers, budget = layer_count(file), int(vram_share * layer_bytes.total())
    from_the_end = itertools.accumulate(layer_bytes[layer] for layer in reversed(range(layers)))
    whole = sum(size <= budget for size in from_the_end)
    settings = [
        Setting(name=f"{whole} of {layers} layers on the GPU", cpu_layers=layers - whole, ubatch=ubatch)
    ]
    if budget and whole < layers:
        settings += [
            Setting(
                name=f"expert cache, CPU share {share:g}",
                cpu_layers=layers,
                ubatch=ubatch,
                cache_bytes=budget,
                cpu_share=share,
                longest_prompt=SHORT_PROMPT if share else None,
            )
            for share in _CPU_SHARES
        ]
    return settings


def _environment(load: Load) -> dict[str, str]:
    variables = dict(os.environ)
    if load.gpu is None:  # even with no layers there, a CUDA build would send prompts to any GPU that it sees
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if load.cpu_library and (package := importlib.util.find_spec("llama_cpp")):
        others = str(Path(str(package.origin)).parent / "lib")  # the libraries that it needs
        for name, first in (("LD_PRELOAD", load.cpu_library), ("LD_LIBRARY_PATH", others)):
            variables[name] = ":".join(filter(None, [first, variables.get(name)]))
    return variables


class Peer:
    """One loaded model, which serves every setting with the same `cpu_layers`. It loads in the background."""

    def __init__(self, load: Load, settings: list[Setting]) -> None:
        self.settings = settings
        self._load, self._first_cpus = load, os.sched_getaffinity(0)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "strata.tools.bench.peer_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_environment(load),
        )
        self._send(load)

    def can_serve(self, load: Load) -> bool:
        # OpenMP counts the CPUs once, and with more threads than that it stops spinning.
        same_weights = load == msgspec.structs.replace(self._load, threads=load.threads, context=load.context)
        return same_weights and os.sched_getaffinity(0) <= self._first_cpus and self._process.poll() is None

    def reuse(self, load: Load, settings: list[Setting]) -> None:
        """Starts afresh on the caller's cores, without reading the weights again."""
        self.settings = settings
        for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), os.sched_getaffinity(0))
        self._send(load)

    def wait_for_buffers(self) -> None:
        """After a load that `announces`. From here on, loading takes no more VRAM."""
        self._receive()

    def finish_loading(self) -> str:
        """Returns the peer's version."""
        version = self._receive().version
        if library := self._load.cpu_library:
            if library not in Path(f"/proc/{self._process.pid}/maps").read_text():  # the loader only warns
                raise InputError(f"llama.cpp could not preload {library}")
            version += f" with {library}"
        for setting in self.settings:
            self.ask(setting)
        return version

    def ask(self, request: Request, timeout_s: float | None = None) -> Reply:
        self._send(request)
        return self._receive(timeout_s or _PATIENCE_S)

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)  # closes the pipes, and waits
        self._log.close()

    def _send(self, request: Request) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `_receive` reports it
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            self._process.stdin.flush()

    def _receive(self, timeout_s: float = _PATIENCE_S) -> Reply:
        assert self._process.stdout is not None
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            raise PeerTimeoutError(f"llama.cpp has not answered for {timeout_s:g} s")
        if line := self._process.stdout.readline():
            return msgspec.json.decode(line, type=Reply)
        status = self._process.wait()
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        raise StrataError("\n  ".join([f"llama.cpp ended with status {status}:", *last_lines]))


class PeerPool:
    """Keeps the peers of one comparison for the next, as loading takes longer than timing."""

    def __init__(self) -> None:
        self._peers: list[Peer] = []

    def take(self, wanted: Mapping[Load, list[Setting]]) -> list[Peer]:
        """Closes every other peer."""
        kept = {load: peer for load in wanted for peer in self._peers if peer.can_serve(load)}
        for peer in self._peers:
            if peer not in kept.values():
                peer.close()
        self._peers = list(kept.values())
        for load, settings in wanted.items():
            if load in kept:
                kept[load].reuse(load, settings)
            else:
                kept[load] = Peer(load, settings)
                self._peers.append(kept[load])
        return [kept[load] for load in wanted]

    def close(self) -> None:
        self.take({})
