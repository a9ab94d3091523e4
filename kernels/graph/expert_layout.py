"""The shapes of a model's experts."""

import ctypes
import functools
import itertools
from dataclasses import dataclass, field

from strata.kernels.abi import ACTIVATION_BLOCK_BYTES, SWIGLU, ExpertLayer
from strata.kernels.quant.formats import Format

_FLOATS_ALIGNMENT = 256  # so that the next blob's tiles stay aligned to cache lines


def operand_bytes(kind: Format, columns: int) -> int:
    """The size of one input row, in the form that weights of this format take."""
    return columns // 32 * ACTIVATION_BLOCK_BYTES if kind.quantized else 4 * columns


@dataclass(frozen=True)
class ExpertShape:
    """See ExpertLayer in types.h."""

    gate: Format
    down: Format
    hidden: int
    width: int
    other_up: Format | None = None  # by default the up matrix has the gate's type
    activation: int = SWIGLU
    limit: float = 0.0
    # Which of gate, up and down have a scale for each expert, and which have a bias.
    scaled: tuple[bool, ...] = (False, False, False)
    biased: tuple[bool, ...] = (False, False, False)

    @property
    def up(self) -> Format:
        return self.other_up or self.gate

    @property
    def has_epilogue(self) -> bool:
        return any(self.scaled + self.biased)

    @property
    def down_offset(self) -> int:
        return self.gate.tiled_bytes(self.width, self.hidden) + self.up.tiled_bytes(self.width, self.hidden)

    @property
    def bias_offsets(self) -> tuple[int, ...]:
        """In the blob; 0 for a matrix without."""
        return tuple(offset * there for offset, there in zip(self._offsets[:3], self.biased, strict=True))

    @property
    def scale_offsets(self) -> tuple[int, ...]:
        return tuple(offset * there for offset, there in zip(self._offsets[3:6], self.scaled, strict=True))

    @functools.cached_property
    def blob_bytes(self) -> int:
        tiles_end, end = self._offsets[0], self._offsets[-1]
        return end + (tiles_end - end) % _FLOATS_ALIGNMENT

    def native(self) -> ExpertLayer:
        return ExpertLayer(
            blob_bytes=self.blob_bytes,
            gate_type=self.gate.id,
            up_type=self.up.id,
            down_type=self.down.id,
            hidden=self.hidden,
            width=self.width,
            activation=self.activation,
            limit=self.limit,
            scale_offsets=self.scale_offsets,
            bias_offsets=self.bias_offsets,
        )

    @property
    def _offsets(self) -> list[int]:
        """Of the three biases and the three scales, which follow the tiles, and of their end."""
        counts = (self.width, self.width, self.hidden, 1, 1, 1)
        sizes = (4 * count * there for count, there in zip(counts, self.biased + self.scaled, strict=True))
        tiles_end = self.down_offset + self.down.tiled_bytes(self.hidden, self.width)
        return list(itertools.accumulate(sizes, initial=tiles_end))

    @property
    def operand_bytes(self) -> int:
        return operand_bytes(self.gate, self.hidden)

    @property
    def gate_up_bytes(self) -> int:
        """A GPU keeps the products of gate and up only if it cannot make both in one kernel."""
        return 0 if self.gate == self.up else 2 * 4 * self.width

    @property
    def activated_bytes(self) -> int:
        return operand_bytes(self.down, self.width)


@dataclass
class ExpertLayout:
    """An expert's key is layer * experts + expert."""

    experts: int  # in each layer
    top_k: int
    shapes: list[ExpertShape] = field(default_factory=list)

    @property
    def layers(self) -> int:
        return len(self.shapes)

    @property
    def total_bytes(self) -> int:
        return self.experts * sum(shape.blob_bytes for shape in self.shapes)

    @property
    def largest_blob(self) -> int:
        return max(shape.blob_bytes for shape in self.shapes)

    @property
    def staging_bytes(self) -> int:
        """Room behind the cache for experts that are fetched when no resident can make way."""
        return self.top_k * self.largest_blob

    def native_layers(self) -> "ctypes.Array[ExpertLayer]":
        layers: ctypes.Array[ExpertLayer] = (ExpertLayer * self.layers)()
        layers[:] = [shape.native() for shape in self.shapes]
        return layers
