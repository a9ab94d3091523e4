"""From a config.json to the tensors of its GGUF file, which come from tracing the family's graph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.program import Limits
from strata.kernels.quant.formats import F32
from strata.model.architectures import ARCHITECTURES
from strata.model.checkpoint.config import Config
from strata.model.checkpoint.safetensors_folder import text_fields
from strata.model.gguf.reader import Tensor
from strata.model.weights import Weights, full_name
from strata.shm.errors import InputError

SMALLEST_LIMITS = Limits(rows=1, context=64, slots=1, pages=1, mtp=True)  # for a trace that is never run


def read_config(path: Path, source: str) -> Config:
    """Refuses what a conversion would get wrong, or what could not run. `source` names the model."""
    fields = text_fields(path)
    configs = [family.config for family in ARCHITECTURES.values() if family.config]
    classes = {name: config for config in configs for name in config.model_types}
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in classes:
        raise InputError(
            f"{source} has the architecture {model_type!r}; supported are {', '.join(classes)}",
            code="unsupported_architecture",
        )
    aliases = classes[model_type].aliases.items()
    renamed = {name: fields[other] for name, others in aliases for other in others if other in fields}
    try:
        config = msgspec.convert(renamed | fields | _rope_fields(fields), classes[model_type])
    except msgspec.ValidationError as error:
        raise InputError(f"{source} has a bad config.json: {error}", code="bad_model_file") from None
    if feature := config.unsupported_feature():
        raise InputError(f"{source} cannot be converted: it has {feature}", code="unsupported_model")
    planned_tensors(config, source)
    return config


def _rope_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Older configs have `rope_scaling`, and call `rope_type` just `type`."""
    merged: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        rope = msgspec.convert(fields.get(key, {}), dict[str, Any])
        merged |= {"rope_type" if name == "type" else name: v for name, v in rope.items() if v is not None}
    return merged


@dataclass(frozen=True)
class PlannedTensor:
    shape: tuple[int, ...]
    is_matrix: bool  # and so may be quantized; norms, biases, routers and convolutions are not


def planned_tensors(config: Config, source: str = "the model") -> dict[str, PlannedTensor]:
    blueprint = _Blueprint(config, source)
    ARCHITECTURES[config.architecture].build(blueprint, SMALLEST_LIMITS)
    return blueprint.planned


class _Blueprint(Weights):
    """The weights of a file that does not exist yet. It notes each tensor that the graph asks for."""

    def __init__(self, config: Config, source: str) -> None:
        self._describe(source, config.architecture, config.metadata(), {})
        self._sizes, self._optional = config.tensor_sizes(), config.optional_tensors()
        self.planned: dict[str, PlannedTensor] = {}

    def has(self, name: str) -> bool:
        return name in self._optional or _part(name) in self._optional

    def size(self, name: str, axis: int) -> int:
        return self._sizes[_part(name)]

    def has_block(self, layer: int) -> bool:
        return True

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name, shape = full_name(name), shape[1:] if len(shape) == 2 and shape[0] == 1 else shape
        self.planned[name] = PlannedTensor(shape, is_matrix=len(shape) > 1 and name.endswith(".weight"))
        return Tensor(name, shape, F32.name, Path(), 0, F32.nbytes(shape))

    def floats(self, name: str, *shape: int, transposed: bool = False, factor: float = 1.0) -> Buffer:
        buffer = super().floats(name, *shape)
        self.planned[full_name(name)] = PlannedTensor(shape, is_matrix=False)
        return buffer

    def descriptor(self, tensor: Tensor) -> int:
        return -1


def _part(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blk.") else name
