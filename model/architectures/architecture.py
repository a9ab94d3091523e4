"""What a model family declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from strata.kernels.graph.program import Limits, Program
from strata.model.checkpoint.config import Config
from strata.model.weights import Weights


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture in GGUF
    build: Callable[[Weights, Limits], Program]  # the graph, which also names every tensor and its shape
    config: type[Config] | None = None  # how to convert a checkpoint; None if it runs only from GGUF
    sampling: Mapping[str, float] = field(default_factory=dict)  # what its makers advise; empty for greedy
