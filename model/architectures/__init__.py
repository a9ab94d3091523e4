"""The registry of model families. Each family is one file, named as its architecture is in GGUF."""

from importlib import import_module

from strata.kernels.graph.program import Limits, Program
from strata.model.architectures.architecture import Architecture
from strata.model.gguf.names import usual_architecture
from strata.model.gguf.reader import GgufFile
from strata.model.weights import Weights
from strata.shm.errors import InputError

_FAMILIES = (
    "deepseek2",
    "deepseek4",
    "gemma4",
    "glm4moe",
    "glm5_next",
    "gpt_oss",
    "granitemoe",
    "minimax_m2",
    "qwen35moe",
    "qwen3moe",
    "qwen4exp",
)
_DECLARED: list[Architecture] = [import_module(f"{__name__}.{name}").ARCHITECTURE for name in _FAMILIES]
ARCHITECTURES = {architecture.name: architecture for architecture in _DECLARED}


def architecture_of(file: GgufFile) -> Architecture:
    if (name := usual_architecture(file.architecture)) not in ARCHITECTURES:
        raise InputError(
            f"{file.paths[0]} has the architecture {file.architecture!r}; "
            f"supported are {', '.join(ARCHITECTURES)}",
            code="unsupported_architecture",
        )
    return ARCHITECTURES[name]


def trace_model(file: GgufFile, limits: Limits) -> tuple[Program, Weights]:
    """Checks the model and records its step. It reads no weights."""
    weights = Weights(file)
    program = architecture_of(file).build(weights, limits)
    weights.check_all_used()
    return program, weights
