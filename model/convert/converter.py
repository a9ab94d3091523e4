"""Converts a safetensors checkpoint to a GGUF file that llama.cpp can load too."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

from strata.kernels.quant.formats import TYPES_BY_NAME
from strata.model.checkpoint.config import Config
from strata.model.checkpoint.safetensors_folder import read_json
from strata.model.checkpoint.tensors import Checkpoint, Reader
from strata.model.convert.blueprint import PlannedTensor, planned_tensors, read_config
from strata.model.convert.checkpoint_tokenizer import tokenizer_metadata
from strata.model.convert.quantize import quantized
from strata.model.gguf.writer import PendingTensor, write_gguf
from strata.model.progress import Progress
from strata.model.sampling import sampling_metadata
from strata.shm.errors import InputError

FORMAT_VERSION = 1  # raise it whenever an earlier conversion of a checkpoint would give other logits
FORMAT_VERSION_KEY = "strata.format_version"
DEFAULT_QUANT = "Q8_0"
FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2}  # quant -> general.file_type


def convert(folder: Path, target: Path, quant: str = DEFAULT_QUANT, progress: Progress | None = None) -> None:
    config, quant = read_config(folder / "config.json", str(folder)), checked_quant(quant)
    checkpoint = _open(folder, config)
    config = config.completed(checkpoint)
    tensors = _pending(config, checkpoint, planned_tensors(config), quant)
    metadata = _metadata(config, target, quant)
    if (generation := folder / "generation_config.json").exists():
        metadata |= sampling_metadata(read_json(generation))
    metadata |= tokenizer_metadata(folder, config.vocab_size)
    write_gguf(target, metadata, tensors, progress, f"Converting to {quant}")


def convert_mtp(
    folder: Path, target: Path, quant: str = DEFAULT_QUANT, progress: Progress | None = None
) -> None:
    """Writes the MTP layer alone, as a sidecar. The folder needs only config.json and its tensors."""
    config, quant = read_config(folder / "config.json", str(folder)), checked_quant(quant)
    checkpoint = _open(folder, config, only=config.mtp_prefixes())
    config = config.completed(checkpoint)
    if not config.has_mtp:
        problem = f"{folder} has no tensors of an MTP layer for a model of {config.num_local_experts} experts"
        raise InputError(problem, code="unsupported_model")
    block = f"blk.{config.num_hidden_layers}."
    planned = {name: tensor for name, tensor in planned_tensors(config).items() if name.startswith(block)}
    tensors = _pending(config, checkpoint, planned, quant)
    # Without the n-gram table's keys, or a reader would look for that table.
    metadata = {key: value for key, value in _metadata(config, target, quant).items() if ".ple." not in key}
    write_gguf(target, metadata, tensors, progress, f"Converting the MTP layer to {quant}")


def converted_sizes(config: Config, quant: str) -> dict[str, int]:
    """The bytes of each tensor that `convert` would write."""
    planned = planned_tensors(config).items()
    return {
        name: TYPES_BY_NAME[_type_of(config, name, tensor, quant)].nbytes(tensor.shape)
        for name, tensor in planned
    }


def checked_quant(quant: str) -> str:
    if quant.upper() not in FILE_TYPES:
        raise InputError(
            f"a checkpoint converts to {', '.join(FILE_TYPES)}, not to {quant}; "
            "for a K type, convert to F16 and run llama-quantize on that file, or name a GGUF repository",
            code="unsupported_type",
        )
    return quant.upper()


def _open(folder: Path, config: Config, only: tuple[str, ...] | None = None) -> Checkpoint:
    quantization = config.quantization_config
    return Checkpoint(folder, quantization.weight_block_size if quantization else None, only)


def _metadata(config: Config, target: Path, quant: str) -> dict[str, Any]:
    return {
        **config.metadata(),
        "general.name": target.stem,
        "general.file_type": FILE_TYPES[quant],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }


def _pending(
    config: Config, checkpoint: Checkpoint, planned: dict[str, PlannedTensor], quant: str
) -> list[PendingTensor]:
    tensors = []
    for name, tensor in planned.items():
        wanted, type_name = config.wanted(name, tensor.shape), _type_of(config, name, tensor, quant)
        reader = config.read(checkpoint, wanted)
        pieces = reader.pieces if config.stored_type(wanted.part) else partial(_pieces, reader, type_name)
        tensors.append(PendingTensor(name, tensor.shape, type_name, pieces))
    checkpoint.refuse_leftovers(config.architecture)
    return tensors


def _type_of(config: Config, name: str, tensor: PlannedTensor, quant: str) -> str:
    return config.stored_type(config.wanted(name, tensor.shape).part) or (
        quant if tensor.is_matrix else "F32"
    )


def _pieces(reader: Reader, type_name: str) -> Iterator[NDArray[Any]]:
    return quantized(reader.pieces(), type_name)
