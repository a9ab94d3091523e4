"""Finds each GGUF tensor in a checkpoint, and checks every name and shape on the way."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.model.convert.checkpoint_config import read_config
from strata.model.convert.checkpoint_names import (
    GLOBAL_NAMES,
    LAYER_NAMES,
    MTP_NAMES,
    PER_EXPERT_NAMES,
    is_mtp,
    text_model_name,
)
from strata.model.convert.hybrid_config import FlashNextConfig, HybridConfig
from strata.model.convert.safetensors_folder import StoredTensor, stored_tensors
from strata.model.gguf.reader import NGRAM_TABLE
from strata.shm.errors import InputError

Floats = NDArray[np.float32]
Reader = Callable[[], Iterator[Floats]]  # yields a tensor in pieces of whole rows

_PIECE_WEIGHTS = 1 << 18  # small enough for the quantizer's temporaries to stay in cache
_MTP_ROUTER = "mtp.layers.0.mlp.gate.weight"
_BY_VALUE_HEAD = ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias")


class Checkpoint:
    def __init__(self, folder: Path, source: str, only_mtp: bool = False) -> None:
        self._source = source
        self.config = read_config(folder / "config.json", source)
        renamed = (
            (text_model_name(name), tensor)
            for name, tensor in stored_tensors(folder, is_mtp if only_mtp else None).items()
        )
        self._stored = {name: tensor for name, tensor in renamed if name}
        self._unused = set(self._stored)
        if isinstance(self.config, HybridConfig):
            # A config can promise an MTP layer that was not saved. And GGUF has one expert count, so it
            # cannot hold the MTP layer of a model that was pruned without it.
            router = self._stored.get(_MTP_ROUTER)
            has_mtp = router is not None and router.shape[:1] == (self.config.num_local_experts,)
            self.config = msgspec.structs.replace(self.config, mtp_num_hidden_layers=int(has_mtp))
            if not has_mtp:
                self._unused = {name for name in self._unused if not is_mtp(name)}

    def find(self, name: str, shape: tuple[int, ...]) -> Reader:
        if name == NGRAM_TABLE:
            return self._ngram_table(shape)
        name = name.removesuffix(".weight")
        if name in GLOBAL_NAMES:
            return self._dense(name, GLOBAL_NAMES[name], shape)
        _, layer, part = name.split(".", 2)
        if part in MTP_NAMES:
            return self._dense(part, MTP_NAMES[part], shape)
        prefix = "mtp.layers.0." if int(layer) == self.config.num_hidden_layers else f"model.layers.{layer}."
        names = tuple(prefix + candidate for candidate in LAYER_NAMES[part])
        if part in PER_EXPERT_NAMES:
            return self._experts(prefix, part, names, shape)
        return self._dense(part, names, shape)

    def hash_constants(self) -> dict[str, list[int]]:
        """The n-gram hash's metadata. It never passes through floats, which would round it."""
        config = self.config
        if not isinstance(config, FlashNextConfig) or not config.ple_layer_ids:
            return {}
        constants = {
            "layer_multipliers": ("layer_multipliers", config.ngram_size),
            "head_offsets": ("ngram_heads_offsets", config.ngram_heads),
            "head_vocab_sizes": ("ngram_heads_vocab_sizes", config.ngram_heads),
        }
        return {
            f"{config.architecture}.ple.{key}": self._take((self._ngram_prefix + name,), (count,)).integers()
            for key, (name, count) in constants.items()
        }

    def refuse_leftovers(self) -> None:
        # Some checkpoints also store a tied head, or RoPE's frequencies.
        names = sorted(name for name in self._unused - {"lm_head.weight"} if not name.endswith("inv_freq"))
        if names:
            raise InputError(
                f"{self._source} has {len(names)} tensors that {self.config.architecture} does not use, "
                f"such as {names[0]}",
                code="unsupported_model",
            )

    @property
    def _ngram_prefix(self) -> str:
        assert isinstance(self.config, FlashNextConfig)
        return f"model.layers.{self.config.ple_layer_ids[0] - 1}.ple.ple_embedding."

    def _ngram_table(self, shape: tuple[int, ...]) -> Reader:
        stem = f"{self._ngram_prefix}ngram_embedding"
        shards: list[StoredTensor] = []
        while (name := f"{stem}.shard_{len(shards)}.weight") in self._stored:
            shards.append(self._take((name,), (*self._stored[name].shape[:1], shape[1])))
        shards = shards or [self._take((f"{stem}.weight",), shape)]
        if (rows := sum(shard.shape[0] for shard in shards)) != shape[0]:
            problem = (
                f"the {len(shards)} shards of {stem} have {rows:,} rows, but config.json implies {shape[0]:,}"
            )
            raise InputError(f"{self._source}: {problem}", code="bad_model_file")
        return _streamed([_all_rows(shard) for shard in shards])

    def _experts(self, prefix: str, part: str, names: tuple[str, ...], shape: tuple[int, ...]) -> Reader:
        experts, rows, columns = shape
        if f"{prefix}mlp.experts.0.down_proj.weight" in self._stored:
            each = [
                f"{prefix}mlp.experts.{index}.{PER_EXPERT_NAMES[part]}.weight" for index in range(experts)
            ]
            return _streamed([_all_rows(self._take((name,), (rows, columns))) for name in each])
        if part == "ffn_down_exps":
            return _streamed([_all_rows(self._take(names, shape))])
        fused, half = self._take(names, (experts, 2 * rows, columns)), part == "ffn_up_exps"
        return _streamed([(fused, (2 * index + half) * rows, rows) for index in range(experts)])

    def _dense(self, part: str, names: tuple[str, ...], shape: tuple[int, ...]) -> Reader:
        config = self.config
        if isinstance(config, FlashNextConfig) and part in ("indexer.q_proj", "indexer.k_proj"):
            queries = config.indexer_n_heads * config.indexer_head_dim
            both = self._take(names, (queries + config.indexer_head_dim, shape[1]))
            return _streamed([(both, queries if part == "indexer.k_proj" else 0, shape[0])])
        if isinstance(config, FlashNextConfig) and part == "nextn.eh_proj":
            square = (config.hidden_size, config.hidden_size)
            halves = [self._take((f"mtp.fc_{half}.weight",), square) for half in ("embedding", "hidden")]
            return _computed(lambda: np.hstack([half.whole() for half in halves]))

        if part.endswith("conv1d"):
            tensor = self._take(names, (shape[0], 1, shape[1]))
        else:
            tensor = self._take(names, (1, *shape) if part == "ffn_gate_inp_shexp" else shape)
        if change := self._change_of(part):
            return _computed(lambda: change(tensor.whole().reshape(shape)))
        return _streamed([_all_rows(tensor)])

    def _change_of(self, part: str) -> Callable[[Floats], Floats] | None:
        """How GGUF's tensor differs from the checkpoint's."""
        config = self.config
        if config.architecture == "granitemoe" and part in ("attn_q", "attn_k"):
            # In GGUF this architecture rotates adjacent pairs; transformers pairs a head's two halves.
            half = config.head_size // 2
            return lambda rows: rows.reshape(-1, 2, half, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        if not isinstance(config, HybridConfig):
            return None
        if "norm" in part and part != "ssm_norm":
            return lambda gains: gains + np.float32(1)
        if part == "ssm_out":
            return lambda matrix: _tile_value_heads(config, matrix.T).T
        if part == "ssm_a":
            return lambda logs: _tile_value_heads(config, -np.exp(logs, dtype=np.float64).astype(np.float32))
        if part in _BY_VALUE_HEAD:
            return lambda rows: _tile_value_heads(config, rows)
        return None

    def _take(self, names: tuple[str, ...], shape: tuple[int, ...]) -> StoredTensor:
        name = next((name for name in names if name in self._stored), None)
        if name is None:
            raise InputError(f"{self._source} lacks the tensor {' or '.join(names)}", code="bad_model_file")
        if self._stored[name].shape != shape:
            problem = f"{name} has the shape {self._stored[name].shape}, but config.json implies {shape}"
            raise InputError(f"{self._source}: {problem}", code="bad_model_file")
        self._unused.discard(name)
        return self._stored[name]


def _tile_value_heads(config: HybridConfig, rows: Floats) -> Floats:
    """Reorders the value heads, which are the last rows. Each has one row, or one for each dimension.

    In a checkpoint, those of one key head are neighbours. In GGUF, value head j goes with key head j % keys.
    """
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    start = 0 if len(rows) == heads else len(rows) - heads * config.linear_value_head_dim
    order = np.arange(start, len(rows)).reshape(keys, heads // keys, -1).swapaxes(0, 1).ravel()
    return np.concatenate([rows[:start], rows[order]])


def _all_rows(tensor: StoredTensor) -> tuple[StoredTensor, int, int]:
    return tensor, 0, math.prod(tensor.shape[:-1])


def _streamed(runs: list[tuple[StoredTensor, int, int]]) -> Reader:
    """Each run is a tensor, a first row and a count."""

    def read() -> Iterator[Floats]:
        for tensor, first, count in runs:
            step = max(1, _PIECE_WEIGHTS // tensor.shape[-1])
            for done in range(0, count, step):
                yield tensor.rows(first + done, min(step, count - done))

    return read


def _computed(compute: Callable[[], Floats]) -> Reader:
    def read() -> Iterator[Floats]:
        rows = np.atleast_2d(compute())
        yield from np.array_split(rows, min(len(rows), 1 + rows.size // _PIECE_WEIGHTS))

    return read
