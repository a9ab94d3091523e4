"""A process that holds one llama.cpp model and times it on request. It ends with its standard input."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import llama_cpp
import msgspec

from strata.tools.bench.peer_batch import time_batch, time_together
from strata.tools.bench.peer_messages import (
    Close,
    Load,
    Reply,
    Request,
    Setting,
    Time,
    TimeBatch,
    TimeTogether,
)


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class _Model:
    def __init__(self, load: Load, announce: Callable[[], object]) -> None:
        self._load = load
        self._held: dict[str, list[int]] = {}  # the tokens in each context
        self._contexts: dict[str, Any] = {}
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        parameters.n_gpu_layers = 0
        if load.gpu is not None:
            if not llama_cpp.llama_supports_gpu_offload():
                sys.exit("this build of llama-cpp-python cannot use the GPU")
            parameters.n_gpu_layers = -1
            parameters.split_mode, parameters.main_gpu = llama_cpp.LLAMA_SPLIT_MODE_NONE, load.gpu
        self._overrides = _experts_on_cpu(load.cpu_layers)  # llama.cpp keeps only the address
        if load.cpu_layers:
            parameters.tensor_buft_overrides = ctypes.addressof(self._overrides)
        if load.cpu_layers and load.pinned:
            parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # reads the experts into pinned memory
        pending = [announce] if load.announces else []

        def on_progress(fraction: float, _: object) -> bool:
            if pending:
                pending.pop()()
            return True

        parameters.progress_callback = llama_cpp.llama_progress_callback(on_progress)
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(load.path), parameters)
        if not self._model:
            sys.exit(f"llama.cpp cannot load {load.path}")

    def reuse(self, load: Load) -> None:
        self._load = load
        for setting in list(self._contexts):
            self.close(setting)

    def open(self, setting: Setting) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = self._load.context * setting.sequences
        parameters.n_batch = (
            self._load.context
            if setting.sequences == 1
            else max(self._load.context, parameters.n_batch, setting.ubatch)
        )
        parameters.n_seq_max, parameters.kv_unified = setting.sequences, setting.unified
        parameters.n_ubatch = setting.ubatch
        parameters.n_outputs_max = setting.sequences  # or it reserves logits for every row of a prompt
        parameters.n_threads = parameters.n_threads_batch = self._load.threads
        parameters.moe_cache_size, parameters.moe_cache_cpu_share = setting.cache_bytes, setting.cpu_share
        if setting.flash_attention is not None:
            parameters.flash_attn_type = int(setting.flash_attention)
        self._contexts[setting.name] = llama_cpp.llama_init_from_model(self._model, parameters)
        if not self._contexts[setting.name]:
            sys.exit(f"llama.cpp cannot start with {setting.name}")

    def time(self, request: Time | TimeBatch | TimeTogether) -> tuple[float, int]:
        """The seconds, and how much of a continuation was read."""
        context = self._contexts[request.setting]
        held = self._held.pop(request.setting, [])
        if isinstance(request, TimeBatch):
            return time_batch(context, request), 0
        if isinstance(request, TimeTogether):
            return time_together(context, request), 0
        if not (held and request.continuation and request.prompt[:-1][: len(held)] == held):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            held = []
        prompt_seconds, _ = _time_steps(context, [request.prompt[len(held) :]])
        seconds, steps = _time_steps(context, [[token] for token in request.continuation], request.limit_s)
        self._held[request.setting] = request.prompt + request.continuation[:steps]
        return seconds if steps else prompt_seconds, steps

    def close(self, setting: str) -> None:
        llama_cpp.llama_free(self._contexts.pop(setting))
        self._held.pop(setting, None)


def _experts_on_cpu(layers: int) -> ctypes.Array[_Override]:
    cpu_buffer_type = llama_cpp.llama_cpp._lib.ggml_backend_cpu_buffer_type
    cpu_buffer_type.restype = ctypes.c_void_p
    patterns = [rf"blk\.{layer}\.ffn_(up|down|gate|gate_up)_exps".encode() for layer in range(layers)]
    return (_Override * (layers + 1))(*(_Override(pattern, cpu_buffer_type()) for pattern in patterns))


def _time_steps(context: Any, steps: list[list[int]], limit_s: float | None = None) -> tuple[float, int]:
    batches = [(llama_cpp.llama_token * len(step))(*step) for step in steps]
    start = time.perf_counter()
    for done, batch in enumerate(batches, 1):
        if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(batch, len(batch))):
            sys.exit(f"llama_decode failed with status {status}")
        llama_cpp.llama_synchronize(context)
        if limit_s and (seconds := time.perf_counter() - start) > limit_s:
            return seconds, done
    return time.perf_counter() - start, len(batches)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever the library prints goes to the log

    def send(seconds: float = 0.0, steps: int = 0) -> None:
        reply = Reply(seconds=seconds, steps=steps, version=f"llama-cpp-python {llama_cpp.__version__}")
        replies.write(msgspec.json.encode(reply) + b"\n")

    model = _Model(msgspec.json.decode(sys.stdin.buffer.readline(), type=Load), send)
    send()
    for line in sys.stdin.buffer:
        timing = 0.0, 0
        match request := msgspec.json.decode(line, type=Request):
            case Load():
                model.reuse(request)
            case Setting():
                model.open(request)
            case Time() | TimeBatch() | TimeTogether():
                timing = model.time(request)
            case Close():
                model.close(request.setting)
        send(*timing)


if __name__ == "__main__":
    main()
