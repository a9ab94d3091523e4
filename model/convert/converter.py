"""Converts a safetensors checkpoint to a GGUF file that llama.cpp can load too."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

from strata.model.convert.checkpoint import Checkpoint, Reader
from strata.model.convert.checkpoint_tokenizer import tokenizer_metadata
from strata.model.convert.decoder_config import DecoderConfig, Shapes
from strata.model.convert.quantize import quantized
from strata.model.gguf.ggml_types import TYPES_BY_NAME
from strata.model.gguf.writer import PendingTensor, write_gguf
from strata.model.progress import Progress
from strata.shm.errors import InputError

FORMAT_VERSION = 1  # raise it whenever the same checkpoint would convert to something else
FORMAT_VERSION_KEY = "strata.format_version"
DEFAULT_QUANT = "Q8_0"
FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2}  # quant -> general.file_type


def convert(folder: Path, target: Path, quant: str = DEFAULT_QUANT, progress: Progress | None = None) -> None:
    checkpoint = Checkpoint(folder, str(folder))
    config, quant = checkpoint.config, checked_quant(quant)
    tensors = _pending(checkpoint, config.tensor_shapes(), quant)
    metadata = _metadata(config, target, quant) | checkpoint.hash_constants()
    checkpoint.refuse_leftovers()
    metadata |= tokenizer_metadata(folder, config.vocab_size)
    write_gguf(target, metadata, tensors, progress, f"Converting to {quant}")


def convert_mtp(
    folder: Path, target: Path, quant: str = DEFAULT_QUANT, progress: Progress | None = None
) -> None:
    """Writes the MTP layer alone, as a sidecar. The folder needs only config.json and the `mtp.*` tensors."""
    checkpoint = Checkpoint(folder, str(folder), only_mtp=True)
    config, quant = checkpoint.config, checked_quant(quant)
    block = f"blk.{config.num_hidden_layers}."
    shapes = {name: shape for name, shape in config.tensor_shapes().items() if name.startswith(block)}
    if not shapes:
        problem = f"{folder} has no `mtp.*` tensors for a model of {config.num_local_experts} experts"
        raise InputError(problem, code="unsupported_model")
    tensors = _pending(checkpoint, shapes, quant)
    checkpoint.refuse_leftovers()
    metadata = {key: value for key, value in _metadata(config, target, quant).items() if ".ple." not in key}
    write_gguf(target, metadata, tensors, progress, f"Converting the MTP layer to {quant}")


def converted_sizes(config: DecoderConfig, quant: str) -> dict[str, int]:
    """The bytes of each tensor that `convert` would write."""
    shapes = config.tensor_shapes().items()
    return {name: TYPES_BY_NAME[_type_of(name, shape, quant)].nbytes(shape) for name, shape in shapes}


def checked_quant(quant: str) -> str:
    if quant.upper() not in FILE_TYPES:
        raise InputError(
            f"a checkpoint converts to {', '.join(FILE_TYPES)}, not to {quant}; "
            "for a K type, convert to F16 and run llama-quantize on that file, or name a GGUF repository",
            code="unsupported_type",
        )
    return quant.upper()


def _metadata(config: DecoderConfig, target: Path, quant: str) -> dict[str, Any]:
    return {
        **config.metadata(),
        "general.name": target.stem,
        "general.file_type": FILE_TYPES[quant],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }


def _pending(checkpoint: Checkpoint, shapes: Shapes, quant: str) -> list[PendingTensor]:
    tensors = []
    for name, shape in shapes.items():
        type_name = _type_of(name, shape, quant)
        pieces = partial(_pieces, checkpoint.find(name, shape), type_name)
        tensors.append(PendingTensor(name, shape, type_name, pieces))
    return tensors


def _type_of(name: str, shape: tuple[int, ...], quant: str) -> str:
    if len(shape) == 1 or name.endswith((".ffn_gate_inp.weight", "_conv1d.weight")):
        return "F32"
    block = TYPES_BY_NAME[quant].block_weights
    if shape[-1] % block:
        problem = f"{name} has rows of {shape[-1]} weights, and {quant} needs a multiple of {block}"
        raise InputError(problem, code="unsupported_model")
    return quant


def _pieces(read: Reader, type_name: str) -> Iterator[NDArray[Any]]:
    return quantized(read(), type_name)
