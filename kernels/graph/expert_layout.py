"""The shapes of a model's experts."""

import ctypes
from dataclasses import dataclass, field

from strata.kernels.abi import ACTIVATION_BLOCK_BYTES, ExpertLayer
from strata.kernels.quant.formats import Format


def operand_bytes(kind: Format, columns: int) -> int:
    """The size of one input row, in the form that weights of this format take."""
    return columns // 32 * ACTIVATION_BLOCK_BYTES if kind.quantized else 4 * columns


@dataclass(frozen=True)
class ExpertShape:
    gate_up: Format
    down: Format
    hidden: int
    width: int

    @property
    def down_offset(self) -> int:
        return self.gate_up.tiled_bytes(2 * self.width, self.hidden)

    @property
    def blob_bytes(self) -> int:
        return self.down_offset + self.down.tiled_bytes(self.hidden, self.width)

    @property
    def operand_bytes(self) -> int:
        return operand_bytes(self.gate_up, self.hidden)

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
        layers = [
            ExpertLayer(shape.blob_bytes, shape.gate_up.id, shape.down.id, shape.hidden, shape.width)
            for shape in self.shapes
        ]
        return (ExpertLayer * self.layers)(*layers)
