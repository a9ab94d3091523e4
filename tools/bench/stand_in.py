"""Writes a stand-in for a large model from its family's config: real shapes and types, random weights.

Its routing is about as hard to cache and to predict as a trained model's. The embedding drifts from one token
id to the next, every layer has norm weights of its own, and the experts change the residual by about 15%.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np

from strata.kernels.quant.formats import FORMATS
from strata.model.checkpoint.config import Config
from strata.model.convert.blueprint import PlannedTensor, planned_tensors
from strata.model.gguf.reader import GgufFile, block_of
from strata.model.gguf.writer import PendingTensor
from strata.model.progress import Progress
from strata.shm.errors import InputError
from strata.tools.bench import stand_in_weights as weights
from strata.tools.bench.drifting_embedding import embedding_and_head
from strata.tools.bench.scratch_gguf import write_scratch_gguf
from strata.tools.bench.stand_in_kinds import KINDS, Kind
from strata.tools.bench.stand_in_kinds import QWEN3 as QWEN3

NAMES = {name: f"stand-in for {kind.model}, random weights" for name, kind in KINDS.items()}
FIRST_ID = 1000  # prompts start here or above

_REVISION_KEY, _REVISION = "strata.stand_in_revision", 3  # raise it when stand-ins become easier or harder
_NORM_SPREAD = 0.33  # of a norm's weights, relative to their mean
_ROUTER_GAIN, _DOWN_GAIN = 2.5, 0.55  # the size of a matrix's outputs, for inputs of size 1
_BIAS_SPREAD = 0.002
# These two make Flash-Next as hard as the real model has been measured to be. Its streams' gates vary so much
# from token to token that about 55% of the predicted experts are right.
# Its n-gram table adds noise, so that a cache of a fifth of the experts has under 70% of the lookups.
_STREAM_GATE_SPREAD, _NGRAM_SPREAD = 0.26, 0.5


def write_stand_in(
    path: Path,
    kind: str,
    progress: Progress | None = None,
    *,
    layers: int | None = None,
    vocabulary: int | None = None,
    experts: int | None = None,
    mtp: bool = False,
) -> None:
    if kind not in KINDS:
        raise InputError(f"there is no stand-in {kind!r}; the kinds are {', '.join(KINDS)}")
    config = resized(KINDS[kind], layers, vocabulary, experts, mtp)
    maker = TensorMaker(KINDS[kind], config)
    types = (maker.type_of(name) for name in ("token_embd.weight", "output.weight"))
    tensors = embedding_and_head((config.vocab_size, config.hidden_size), next(types), next(types), progress)
    metadata = config.metadata() | weights.tokenizer_metadata(config.vocab_size)
    metadata |= {"general.name": NAMES[kind], _REVISION_KEY: _REVISION}
    write_scratch_gguf(path, metadata, tensors + maker.other_tensors(), progress, "Writing the stand-in")


def resized(
    kind: Kind,
    layers: int | None = None,
    vocabulary: int | None = None,
    experts: int | None = None,
    mtp: bool = False,
) -> Config:
    real = kind.config
    if layers and layers < kind.least_layers:
        raise InputError(f"{kind.model} needs at least {kind.least_layers} layers, to have one of each sort")
    if mtp and not real.mtp_prefixes():
        raise InputError(f"{kind.model} has no MTP layer")
    vocabulary = vocabulary or real.vocab_size
    return msgspec.structs.replace(
        real,
        num_hidden_layers=layers or real.num_hidden_layers,
        vocab_size=vocabulary,
        num_local_experts=experts or real.num_local_experts,
        mtp_layers=int(mtp),
        **{name: size * vocabulary for name, size in kind.sizes.items()},
    )


def is_stand_in(file: GgufFile) -> bool:
    return file.metadata.get("general.name") in NAMES.values()


def is_current(file: GgufFile, kind: str, layers: int | None, mtp: bool) -> bool:
    """Whether it is what `write_stand_in` would write now."""
    real, keys = (
        resized(KINDS[kind], layers, mtp=mtp).metadata(),
        ("block_count", "vocab_size", "expert_count"),
    )
    expected = {name: value for name, value in real.items() if name.partition(".")[2] in keys}
    expected |= {"general.name": NAMES[kind], _REVISION_KEY: _REVISION}
    return all(file.metadata.get(name) == value for name, value in expected.items())


class TensorMaker:
    def __init__(self, kind: Kind, config: Config) -> None:
        self._kind, self._config = kind, config
        self._matrices = weights.RandomMatrices()
        self._types = {pattern: _drawn(types) for pattern, types in kind.types.items()}

    def other_tensors(self) -> list[PendingTensor]:
        """All but the embedding and the head."""
        planned = planned_tensors(self._config).items()
        return [
            self._make(*each) for each in planned if each[0] not in ("token_embd.weight", "output.weight")
        ]

    def type_of(self, name: str) -> str:
        return next(self._types[self._pattern_of(name)])

    def _pattern_of(self, name: str) -> str:
        return next(pattern for pattern in self._types if re.search(pattern, name))

    def _make(self, name: str, planned: PlannedTensor) -> PendingTensor:
        shape, listed = planned.shape, self._kind.types[self._pattern_of(name)]
        float_type = listed if isinstance(listed, str) and not FORMATS[listed].quantized else None
        if "tid2eid" in name:  # distinct experts for each token, all equally often
            experts, generator = self._config.num_local_experts, np.random.default_rng(block_of(name))
            ids = (
                generator.random((shape[0], experts), np.float32)
                .argpartition(shape[1] - 1)[:, : shape[1]]
                .astype(np.int32)
            )
            return PendingTensor(name, shape, "I32", lambda: [ids])
        if name.endswith(".bias"):
            return weights.normal(name, shape, "F32", _BIAS_SPREAD)
        if len(shape) == 1 and "ffn_gate_inp_shexp" not in name:
            mean = next((gain for pattern, gain in self._kind.gains.items() if re.search(pattern, name)), 1.0)
            varies = "norm" in name and name.startswith("blk.") and ".nextn." not in name
            return weights.gains(name, shape[0], self._config.hidden_size, mean, _NORM_SPREAD * varies)
        if name.endswith("ffn_gate_inp.weight"):
            return weights.normal(name, shape, float_type or "F32", _ROUTER_GAIN / math.sqrt(shape[-1]))
        if not planned.is_matrix:
            spread = 0.5 if "ssm_conv1d" in name else weights.WEIGHT_SPREAD
            return weights.normal(name, shape, float_type or "F32", spread)
        if "nextn.eh_proj" in name:  # passes the embedding on, so that the MTP layer counts upwards too
            return weights.computed(name, shape, "Q8_0", lambda: np.eye(*shape, dtype=np.float32))
        is_mtp = block_of(name) == self._config.num_hidden_layers  # published MTP layers are Q8_0
        type_name = float_type or ("Q8_0" if is_mtp else self.type_of(name))
        if "hc_ffn_up" in name:  # alike for every stream, as unlike gates would average out
            hidden = self._config.hidden_size
            one = self._matrices.matrix(name, (hidden, shape[1]), type_name, _STREAM_GATE_SPREAD)
            return PendingTensor(name, shape, type_name, lambda: [*one.pieces()] * (shape[0] // hidden))
        if ".ffn_down" in name:
            return self._matrices.matrix(
                name, shape, type_name, self._kind.update * _DOWN_GAIN / shape[-1] ** 0.5
            )
        spread = _NGRAM_SPREAD if "per_layer_token_embd" in name else weights.WEIGHT_SPREAD
        return self._matrices.matrix(name, shape, type_name, spread)


def _drawn(types: str | Mapping[str, int]) -> Iterator[str]:
    names = [types] if isinstance(types, str) else list(Counter(types).elements())
    np.random.default_rng(0).shuffle(names)
    return itertools.cycle(names)
