"""Finds tensors in a checkpoint by GGUF's names for them, and checks every shape on the way."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.model.checkpoint.safetensors_folder import FP8, StoredTensor, stored_tensors
from strata.shm.errors import InputError

Floats = NDArray[np.float32]
Names = dict[str, tuple[str, ...]]

_PIECE_WEIGHTS = 1 << 18  # small enough for the quantizer's temporaries to stay in cache
_NOT_TEXT = ("visual.", "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.")


@dataclass(frozen=True)
class Reader:
    """A tensor that is read only when it is written, in pieces of whole rows."""

    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[NDArray[Any]]]  # floats, or the bytes of the config's `stored_type`

    @classmethod
    def computed(cls, shape: tuple[int, ...], compute: Callable[[], Floats]) -> "Reader":
        def pieces() -> Iterator[Floats]:
            rows = compute().reshape(-1, shape[-1])
            yield from np.array_split(rows, min(len(rows), 1 + rows.size // _PIECE_WEIGHTS))

        return cls(shape, pieces)

    @classmethod
    def streamed(cls, shape: tuple[int, ...], ranges: list[tuple[StoredTensor, int, int]]) -> "Reader":
        """Each range is a tensor, a first row and a count of rows."""

        def pieces() -> Iterator[Floats]:
            for tensor, first, count in ranges:
                step = max(1, _PIECE_WEIGHTS // tensor.shape[-1])
                for done in range(0, count, step):
                    yield tensor.rows(first + done, min(step, count - done))

        return cls(shape, pieces)

    def changed(self, change: Callable[[Floats], Floats]) -> "Reader":
        """`change` gets the whole tensor at once."""
        return self.computed(
            self.shape, lambda: change(np.concatenate(list(self.pieces())).reshape(self.shape))
        )


@dataclass(frozen=True)
class Wanted:
    """A tensor of the GGUF file."""

    part: str  # its name without the block and `.weight`, such as attn_q or attn_q.bias
    prefix: str  # of its layer's names in the checkpoint; empty outside the blocks
    shape: tuple[int, ...]

    def names(self, own: Names) -> list[str]:
        """What a checkpoint may call it: first the family's own names, then those of the gguf package."""
        import gguf  # slow to import, and only a conversion needs it

        names = [name[1:] if name[0] == "/" else self.prefix + name for name in own.get(self.part, ())]
        stem, suffixes = self.part, [".weight", ""]
        if stem.endswith(".bias"):
            stem, suffixes = stem.removesuffix(".bias"), [".bias", "_bias"]
        known = gguf.TensorNameMap.block_mappings_cfg if self.prefix else gguf.TensorNameMap.mappings_cfg
        layer = "model.layers.{bid}." if self.prefix else ""
        for kind, patterns in known.items():
            if gguf.TENSOR_NAMES.get(kind) == (f"blk.{{bid}}.{stem}" if self.prefix else stem):
                stems = [
                    self.prefix + name.removeprefix(layer) for name in patterns if name.startswith(layer)
                ]
                names += [name + suffix for name in stems for suffix in suffixes]
        return names


class Checkpoint:
    def __init__(
        self, folder: Path, fp8_block: tuple[int, int] | None, only: tuple[str, ...] | None = None
    ) -> None:
        """With `only`, just the MTP layer is read, whose names start with those prefixes."""
        self._fp8_block = fp8_block
        self._source, self.only_mtp = folder, only is not None
        stored = stored_tensors(
            folder, None if only is None else lambda name: text_name(name).startswith(only)
        )
        self._stored = {text_name(name): tensor for name, tensor in stored.items()}
        self._unused = set(self._stored)
        self.skip((*_NOT_TEXT, *(f"model.{prefix}" for prefix in _NOT_TEXT)))

    def shape(self, names: Sequence[str]) -> tuple[int, ...]:
        """Of the first of these tensors that exists; empty if none does."""
        return next((self._stored[name].shape for name in names if name in self._stored), ())

    def take(self, names: str | Sequence[str], shape: tuple[int, ...]) -> StoredTensor:
        """The first of these tensors that exists. Axes of length 1 do not count in its shape."""
        names = [names] if isinstance(names, str) else names
        name = next((name for name in names if name in self._stored), None)
        if name is None:
            usual = next((name for name in names if name.startswith("model.")), names[0])
            raise InputError(f"{self._source} lacks the tensor {usual}", code="bad_model_file")
        tensor = self._stored[name]
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            problem = f"{name} has the shape {tensor.shape}, but config.json implies {shape}"
            raise InputError(f"{self._source}: {problem}", code="bad_model_file")
        self._unused.discard(name)
        if tensor.dtype != FP8:
            return dataclasses.replace(tensor, shape=shape)
        if not self._fp8_block or len(shape) != 2:
            problem = f"{name} is FP8, but is not a matrix with a scale for each block"
            raise InputError(f"{self._source}: {problem}", code="unsupported_model")
        blocks = tuple(-(-length // size) for length, size in zip(shape, self._fp8_block, strict=True))
        scales = self.take([f"{name}_scale_inv", f"{name.removesuffix('.weight')}.scale"], blocks)
        return dataclasses.replace(tensor, shape=shape, scales=scales, block=self._fp8_block)

    def matrix(self, names: str | Sequence[str], shape: tuple[int, ...]) -> Reader:
        return Reader.streamed(shape, [_all_rows(self.take(names, shape))])

    def experts(self, wanted: Wanted, own: Names) -> Reader:
        """A checkpoint holds each expert apart, or all in one tensor, where gate and up are then merged."""
        experts, rows, columns = wanted.shape
        for name in wanted.names(own):
            before, found, after = name.partition(".experts.")
            if found and f"{before}.experts.0.{after}" in self._stored:
                each = (self.take(f"{before}.experts.{n}.{after}", (rows, columns)) for n in range(experts))
                return Reader.streamed(wanted.shape, [_all_rows(tensor) for tensor in each])
        if wanted.part == "ffn_down_exps":
            return self.matrix(wanted.names(own), wanted.shape)
        names = dataclasses.replace(wanted, part="ffn_gate_up_exps").names(own)
        merged, half = self.take(names, (experts, 2 * rows, columns)), wanted.part == "ffn_up_exps"
        return Reader.streamed(wanted.shape, [(merged, (2 * n + half) * rows, rows) for n in range(experts)])

    def mxfp4(self, stem: str, shape: tuple[int, int, int], own_rows: slice) -> Reader:
        """Repacks experts that are MXFP4 already. Of each expert's rows it keeps `own_rows`."""
        experts, rows, columns = shape
        codes = self.take(f"{stem}_blocks", (experts, rows, columns // 32, 16))
        scales = self.take(f"{stem}_scales", (experts, rows, columns // 32))
        blocks = rows * columns // 32

        def pieces() -> Iterator[NDArray[np.uint8]]:
            for expert in range(experts):
                pairs = codes.row_bytes(expert * blocks, blocks).reshape(rows, -1, 16)[own_rows]
                yield _mxfp4_blocks(pairs, scales.row_bytes(expert * rows, rows)[own_rows])

        return Reader((experts, len(range(rows)[own_rows]), columns), pieces)

    def mxfp4_matrix(self, names: Sequence[str], shape: tuple[int, ...]) -> Reader:
        """Repacks one matrix. Its `.weight` has two codes in a byte, and its `.scale` the exponents."""
        rows, columns = shape
        codes = self.take(names, (rows, columns // 2))
        scales = self.take([f"{name.removesuffix('.weight')}.scale" for name in names], (rows, columns // 32))
        if codes.nbytes + scales.nbytes != rows * columns // 32 * 17:
            raise InputError(f"{self._source}: {names[0]} is not stored as MXFP4", code="bad_model_file")

        def pieces() -> Iterator[NDArray[np.uint8]]:
            yield _mxfp4_blocks(codes.row_bytes(0, rows).reshape(rows, -1, 16), scales.row_bytes(0, rows))

        return Reader(shape, pieces)

    def sharded(self, stem: str, shape: tuple[int, ...]) -> Reader:
        """A table that is one tensor, or is cut by rows into shard_0, shard_1 and so on."""
        shards: list[StoredTensor] = []
        while (name := f"{stem}.shard_{len(shards)}.weight") in self._stored:
            shards.append(self.take(name, (*self._stored[name].shape[:1], shape[1])))
        shards = shards or [self.take(f"{stem}.weight", shape)]
        if (rows := sum(shard.shape[0] for shard in shards)) != shape[0]:
            problem = (
                f"the {len(shards)} shards of {stem} have {rows:,} rows, but config.json implies {shape[0]:,}"
            )
            raise InputError(f"{self._source}: {problem}", code="bad_model_file")
        return Reader.streamed(shape, [_all_rows(shard) for shard in shards])

    def skip(self, prefixes: tuple[str, ...]) -> None:
        """These tensors are left out on purpose."""
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def refuse_leftovers(self, architecture: str) -> None:
        # Some checkpoints also store a tied head, or RoPE's frequencies.
        names = sorted(name for name in self._unused - {"lm_head.weight"} if not name.endswith("inv_freq"))
        if names:
            raise InputError(
                f"{self._source} has {len(names)} tensors that {architecture} does not use, "
                f"such as {names[0]}",
                code="unsupported_model",
            )


def text_name(name: str) -> str:
    """The name that a checkpoint without a vision tower would use."""
    return name.replace("model.language_model.", "model.", 1).replace("model.mtp.", "mtp.", 1)


def _mxfp4_blocks(pairs: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """In a checkpoint a byte holds weights 2i and 2i + 1 of its block; in GGUF, i and i + 16."""
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:2], 32)
    return np.concatenate([exponents[..., None], nibbles[..., :16] | nibbles[..., 16:] << 4], axis=-1)


def _all_rows(tensor: StoredTensor) -> tuple[StoredTensor, int, int]:
    return tensor, 0, math.prod(tensor.shape[:-1])
