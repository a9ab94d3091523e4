"""One short file for each architecture, named as in GGUF."""

from strata.kernels.graph.program import Limits, Program
from strata.model.architectures import granitemoe, qwen3moe, qwen4exp, qwen35moe
from strata.model.gguf.reader import GgufFile
from strata.model.weights import Weights
from strata.shm.errors import InputError

_ARCHITECTURES = {
    "granitemoe": granitemoe.describe,
    "qwen3moe": qwen3moe.describe,
    "qwen35moe": qwen35moe.describe,
    "qwen4exp": qwen4exp.describe,
}


def trace_model(file: GgufFile, limits: Limits) -> tuple[Program, Weights]:
    """Checks the model and records its step. It reads no weights."""
    if file.architecture not in _ARCHITECTURES:
        raise InputError(
            f"{file.paths[0]} has the architecture {file.architecture!r}; "
            f"supported are {', '.join(_ARCHITECTURES)}",
            code="unsupported_architecture",
        )
    weights = Weights(file)
    program = _ARCHITECTURES[file.architecture](weights, limits)
    weights.check_all_used()
    return program, weights
