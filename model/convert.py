"""Converts a safetensors checkpoint to a GGUF file that llama.cpp can load too."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.model.checkpoint_config import CheckpointConfig, read_config
from strata.model.checkpoint_tokenizer import tokenizer_metadata
from strata.model.ggml_types import TYPES_BY_NAME
from strata.model.gguf_writer import PendingTensor, write_gguf
from strata.model.progress import Progress
from strata.model.quantize import quantized
from strata.model.safetensors_folder import StoredTensor, stored_tensors
from strata.shm.errors import InputError

FORMAT_VERSION = 1  # raise it whenever the same checkpoint would convert to something else
FORMAT_VERSION_KEY = "strata.format_version"
DEFAULT_QUANT = "Q8_0"
FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2}  # quant -> general.file_type

_PIECE_WEIGHTS = 1 << 18  # small enough for the quantizer's temporaries to stay in cache
_GLOBAL_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
# A checkpoint may use any one of a tensor's names.
_FUSED_GATE_UP = (
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.gate_up_proj",
    "mlp.experts.gate_up_proj",
)
_LAYER_NAMES = {
    "attn_norm": ("input_layernorm.weight",),
    "attn_q": ("self_attn.q_proj.weight",),
    "attn_k": ("self_attn.k_proj.weight",),
    "attn_v": ("self_attn.v_proj.weight",),
    "attn_output": ("self_attn.o_proj.weight",),
    "attn_q_norm": ("self_attn.q_norm.weight",),
    "attn_k_norm": ("self_attn.k_norm.weight",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    "ffn_gate_inp": (
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.router.weight",
        "mlp.gate.weight",
    ),
    "ffn_gate_exps": _FUSED_GATE_UP,
    "ffn_up_exps": _FUSED_GATE_UP,
    "ffn_down_exps": (
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
        "mlp.experts.down_proj",
    ),
}
_PER_EXPERT_NAMES = {"ffn_gate_exps": "gate_proj", "ffn_up_exps": "up_proj", "ffn_down_exps": "down_proj"}


def convert(folder: Path, target: Path, quant: str = DEFAULT_QUANT, progress: Progress | None = None) -> None:
    quant = checked_quant(quant)
    config = read_config(folder / "config.json", str(folder))
    checkpoint = _Checkpoint(folder, config)
    tensors = []
    for name, shape in config.tensor_shapes().items():
        type_name = _type_of(name, shape, quant)
        pieces = partial(_pieces, checkpoint.find(name, shape), type_name)
        tensors.append(PendingTensor(name, shape, type_name, pieces))
    checkpoint.refuse_leftovers()
    metadata = {
        **config.metadata(),
        "general.name": target.stem,
        "general.file_type": FILE_TYPES[quant],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
        **tokenizer_metadata(folder, config.vocab_size),
    }
    write_gguf(target, metadata, tensors, progress, f"Converting to {quant}")


def converted_bytes(config: CheckpointConfig, quant: str) -> int:
    """The size of the weights that `convert` would write."""
    shapes = config.tensor_shapes().items()
    return sum(TYPES_BY_NAME[_type_of(name, shape, quant)].nbytes(shape) for name, shape in shapes)


def checked_quant(quant: str) -> str:
    if quant.upper() not in FILE_TYPES:
        raise InputError(
            f"a checkpoint converts to {', '.join(FILE_TYPES)}, not to {quant}; "
            "for a K type, convert to F16 and run llama-quantize on that file, or name a GGUF repository",
            code="unsupported_type",
        )
    return quant.upper()


def _type_of(name: str, shape: tuple[int, ...], quant: str) -> str:
    if len(shape) == 1 or ".ffn_gate_inp." in name:
        return "F32"
    block = TYPES_BY_NAME[quant].block_weights
    if shape[-1] % block:
        problem = f"{name} has rows of {shape[-1]} weights, and {quant} needs a multiple of {block}"
        raise InputError(problem, code="unsupported_model")
    return quant


@dataclass(frozen=True)
class _Rows:
    """A run of rows in a stored tensor."""

    tensor: StoredTensor
    first: int
    count: int
    interleave: bool = False  # alternate between the first and the second half


class _Checkpoint:
    """Finds the rows of each GGUF tensor, and checks every name and shape on the way."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self._folder, self._config = folder, config
        self._stored = stored_tensors(folder)
        self._unused = set(self._stored)

    def find(self, name: str, shape: tuple[int, ...]) -> list[_Rows]:
        if name in _GLOBAL_NAMES:
            return [self._whole([_GLOBAL_NAMES[name]], shape)]
        _, layer, part, _ = name.split(".")
        prefix = f"model.layers.{layer}."
        names = [prefix + candidate for candidate in _LAYER_NAMES[part]]

        if part in _PER_EXPERT_NAMES and f"{prefix}mlp.experts.0.down_proj.weight" in self._stored:
            pattern = f"{prefix}mlp.experts.{{}}.{_PER_EXPERT_NAMES[part]}.weight"
            return [self._whole([pattern.format(expert)], shape[1:]) for expert in range(shape[0])]
        if part in ("ffn_gate_exps", "ffn_up_exps"):
            experts, width, hidden = shape
            fused = self._take(names, (experts, 2 * width, hidden))
            half = part == "ffn_up_exps"
            return [_Rows(fused, (2 * expert + half) * width, width) for expert in range(experts)]
        if part in ("attn_q", "attn_k") and self._config.architecture == "granitemoe":
            # In GGUF this architecture rotates adjacent pairs; transformers pairs a head's two halves.
            matrix, head = self._take(names, shape), self._config.head_size
            return [_Rows(matrix, first, head, interleave=True) for first in range(0, shape[0], head)]
        return [self._whole(names, shape)]

    def refuse_leftovers(self) -> None:
        # Some checkpoints also store a tied head, or RoPE's frequencies.
        names = sorted(name for name in self._unused - {"lm_head.weight"} if not name.endswith("inv_freq"))
        if names:
            raise InputError(
                f"{self._folder} has {len(names)} tensors that {self._config.architecture} does not use, "
                f"such as {names[0]}",
                code="unsupported_model",
            )

    def _whole(self, names: list[str], shape: tuple[int, ...]) -> _Rows:
        return _Rows(self._take(names, shape), 0, math.prod(shape[:-1]))

    def _take(self, names: list[str], shape: tuple[int, ...]) -> StoredTensor:
        name = next((name for name in names if name in self._stored), None)
        if name is None:
            raise InputError(f"{self._folder} lacks the tensor {' or '.join(names)}", code="bad_model_file")
        if self._stored[name].shape != shape:
            problem = f"{name} has the shape {self._stored[name].shape}, but config.json implies {shape}"
            raise InputError(f"{self._folder}: {problem}", code="bad_model_file")
        self._unused.discard(name)
        return self._stored[name]


def _pieces(runs: list[_Rows], type_name: str) -> Iterator[NDArray[Any]]:
    return quantized(_read(runs), type_name)


def _read(runs: list[_Rows]) -> Iterator[NDArray[np.float32]]:
    for run in runs:
        columns = run.tensor.shape[-1]
        step = run.count if run.interleave else max(1, _PIECE_WEIGHTS // columns)
        for done in range(0, run.count, step):
            rows = run.tensor.rows(run.first + done, min(step, run.count - done))
            if run.interleave:
                rows = rows.reshape(2, -1, columns).swapaxes(0, 1).reshape(-1, columns)
            yield rows
