"""A model's default sampling: what its file records, else what its family's makers advise, else greedy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from strata.model.architectures import architecture_of
from strata.model.gguf.reader import GgufFile

# Our name, which is also generation_config.json's -> GGUF's key, and the least and the largest value.
_SETTINGS = {
    "temperature": ("general.sampling.temp", 0, 100),
    "top_p": ("general.sampling.top_p", 1e-6, 1),
    "top_k": ("general.sampling.top_k", 0, 2**31 - 1),
    "min_p": ("general.sampling.min_p", 0, 1),
    "repetition_penalty": ("general.sampling.penalty_repeat", 1e-6, 100),
}


@dataclass(frozen=True)
class DefaultSampling:
    values: dict[str, Any]  # always the temperature, and perhaps the other settings above
    source: Literal["file", "family", "greedy"]


def default_sampling(file: GgufFile) -> DefaultSampling:
    recorded = _usable({name: file.metadata.get(key) for name, (key, _, _) in _SETTINGS.items()})
    advised = dict(architecture_of(file).sampling)
    if recorded:  # transformers leaves a temperature of 1 out, since that is its default
        return DefaultSampling({"temperature": 1.0} | advised | recorded, "file")
    return DefaultSampling(advised, "family") if advised else DefaultSampling({"temperature": 0.0}, "greedy")


def sampling_metadata(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The GGUF metadata that records a checkpoint's generation_config.json."""
    values = _usable(generation_config)
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    elif generation_config.get("do_sample"):
        values.setdefault("temperature", 1.0)
    return {_SETTINGS[name][0]: value for name, value in values.items()}


def _usable(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are numbers in their range. A negative top_k means no limit, as in llama.cpp."""
    usable: dict[str, Any] = {}
    for name, (_, least, most) in _SETTINGS.items():
        value = values.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        # GGUF stores float32, in which 0.95 would read as 0.949999988.
        value = max(0, int(value)) if name == "top_k" else float(f"{value:.6g}")
        if least <= value <= most:
            usable[name] = value
    return usable
