"""The registry of model families. Each family is one file, named as its architecture is in GGUF."""

from strata.kernels.graph.program import Limits, Program
from strata.model.architectures import (
    deepseek2,
    gemma4,
    glm4moe,
    gpt_oss,
    granitemoe,
    minimax_m2,
    qwen3moe,
    qwen4exp,
    qwen35moe,
)
from strata.model.architectures.architecture import Architecture
from strata.model.gguf.reader import GgufFile
from strata.model.weights import Weights
from strata.shm.errors import InputError

_FAMILIES = (
    deepseek2,
    granitemoe,
    qwen3moe,
    qwen35moe,
    qwen4exp,
    glm4moe,
    minimax_m2,
    gpt_oss,
    gemma4,
)
ARCHITECTURES: dict[str, Architecture] = {
    family.ARCHITECTURE.name: family.ARCHITECTURE for family in _FAMILIES
}


def architecture_of(file: GgufFile) -> Architecture:
    if file.architecture not in ARCHITECTURES:
        raise InputError(
            f"{file.paths[0]} has the architecture {file.architecture!r}; "
            f"supported are {', '.join(ARCHITECTURES)}",
            code="unsupported_architecture",
        )
    return ARCHITECTURES[file.architecture]


def trace_model(file: GgufFile, limits: Limits) -> tuple[Program, Weights]:
    """Checks the model and records its step. It reads no weights."""
    weights = Weights(file)
    program = architecture_of(file).build(weights, limits)
    weights.check_all_used()
    return program, weights
