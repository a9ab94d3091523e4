"""A model file as a graph sees it: checked settings, and tensors that load when they are needed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.trace import Matrix
from strata.kernels.quant.formats import BF16, F16, F32
from strata.model.gguf.reader import GgufFile, Tensor, block_of
from strata.shm.errors import InputError
from strata.shm.segment import Bytes

_MOST_MTP_LAYERS = 16


@dataclass(frozen=True)
class Stored:
    """Some rows and columns of a tensor in the file."""

    weights: "Weights"
    tensor: Tensor
    rows: NDArray[np.int64]  # ascending
    columns: range

    def with_rows(self, which: slice | NDArray[np.bool_]) -> "Stored":
        return dataclasses.replace(self, rows=self.rows[which])

    def matrix(self, region: Region = Region.WEIGHTS) -> Matrix:
        kind, shape = self.tensor.format, (len(self.rows), len(self.columns))
        return Matrix(Buffer(region, kind.tiled_bytes(*shape), self._tiled), kind, *shape)

    def _tiled(self) -> Bytes:
        kind, first, end = self.tensor.format, int(self.rows[0]), int(self.rows[-1]) + 1
        size = kind.row_bytes(self.tensor.shape[-1])
        data = self.weights.file.read(self.tensor, first * size, (end - first) * size).reshape(-1, size)
        data = data if end - first == len(self.rows) else data[self.rows - first]
        data = np.ascontiguousarray(
            data[:, kind.row_bytes(self.columns.start) : kind.row_bytes(self.columns.stop)]
        )
        tiles = np.empty(kind.tiled_bytes(len(self.rows), len(self.columns)), np.uint8)
        native.host().tile_matrix(
            kind.id, native.address(data), len(self.rows), len(self.columns), native.address(tiles)
        )
        return tiles


@dataclass(frozen=True)
class ExpertRange:
    """Expert n's part of a tensor is `size` bytes from start + n * stride."""

    tensor: Tensor
    start: int
    stride: int
    size: int


@dataclass(frozen=True)
class ExpertSource:
    """Where a layer's experts lie in the file."""

    matrices: list[ExpertRange]  # gate, up and down, which are tiled
    floats: list[tuple[ExpertRange, int]]  # biases and scales, which are copied to that offset in the blob


def full_name(name: str) -> str:
    """GGUF ends a tensor's name with `.weight`, except for biases, scales and DeltaNet's rates."""
    return name if name.endswith((".bias", ".scale", ".ssm_a")) else f"{name}.weight"


class Weights:
    """Tensors are named without their `.weight`, and settings without the architecture."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._describe(str(file.paths[0]), file.architecture, file.metadata, file.tensors)

    def _describe(
        self, source: str, architecture: str, metadata: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> None:
        self._source, self._architecture = source, architecture
        self._metadata, self._tensors = metadata, tensors
        self._used: set[str] = set()
        self.expert_sources: list[ExpertSource] = []  # one for each layer of experts

    def count(self, key: str, default: int | None = None) -> int:
        value = self.setting(key, default)
        if not isinstance(value, int) or value < 1:
            raise self.refusal(
                f"{key} is {'missing' if value is None else value}, not a positive whole number"
            )
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.setting(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refusal(f"{key} is {'missing' if value is None else value}, not a positive number")
        return value

    def integers(self, key: str, least_count: int) -> list[int]:
        values = self.setting(key, [])
        if (
            not isinstance(values, list)
            or len(values) < least_count
            or not all(isinstance(v, int) and v >= 0 for v in values)
        ):
            raise self.refusal(f"{key} is not a list of at least {least_count} whole numbers")
        return values

    def setting(self, key: str, default: object = None) -> object:
        return self._metadata.get(f"{self._architecture}.{key}", default)

    def blocks(self) -> tuple[int, range]:
        """The number of ordinary layers, and the blocks of MTP layers that follow them."""
        blocks = self.count("block_count")
        mtp = self.count("nextn_predict_layers") if self.setting("nextn_predict_layers") else 0
        if not 0 <= mtp < min(blocks, _MOST_MTP_LAYERS):
            raise self.refusal(f"nextn_predict_layers is {mtp}, and block_count is {blocks}")
        if not self.has_block(blocks - mtp - 1):
            raise self.refusal(f"block_count is {blocks}, but it has no tensor of block {blocks - mtp - 1}")
        return blocks - mtp, range(blocks - mtp, blocks)

    def has_block(self, layer: int) -> bool:
        return any(block_of(name) == layer for name in self._tensors)

    def has(self, name: str) -> bool:
        """Whether the file has an optional tensor."""
        return self._find(name) is not None

    def size(self, name: str, axis: int) -> int:
        """The length of a tensor's axis, or 0 if it is missing. Not every converter records these as keys."""
        tensor = self._find(name)
        return tensor.shape[axis] if tensor and tensor.shape else 0

    def all_of_type(self, part: str, type_name: str) -> bool:
        """Whether the tensor `part` has this type in every block."""
        types = {t.type_name for name, t in self._tensors.items() if name.endswith(f".{part}.weight")}
        return types == {type_name}

    def floats(self, name: str, *shape: int, transposed: bool = False) -> Buffer:
        """A norm's gain, a router or a convolution, widened to float32."""
        tensor = self.tensor(name, shape)
        if tensor.format.quantized:
            raise self.refusal(f"{tensor.name} is {tensor.type_name}, but must be F32, F16 or BF16")

        def content() -> NDArray[np.float32]:
            values = self._widened(tensor)
            return values.reshape(shape).T.copy() if transposed else values

        return Buffer(Region.WEIGHTS, 4 * math.prod(shape), content)

    def matrix(self, name: str, rows: int, columns: int, region: Region = Region.WEIGHTS) -> Matrix:
        return self._stored(name, rows, columns).matrix(region)

    def stacked(self, prefix: str, merged: str, columns: int, **rows: int) -> list[Stored]:
        """Matrices with one input, which a file holds under their own names or as the rows of `merged`."""
        if not self.has(prefix + merged):
            return [self._stored(prefix + name, count, columns) for name, count in rows.items()]
        whole, ends = (
            self._stored(prefix + merged, sum(rows.values()), columns),
            np.cumsum([0, *rows.values()]),
        )
        return [whole.with_rows(slice(*span)) for span in itertools.pairwise(ends)]

    def halves(self, name: str, rows: int, columns: int) -> list[Matrix]:
        """The left and right of a matrix that takes two inputs of `columns` side by side."""
        whole = self._stored(name, rows, 2 * columns)
        if columns % whole.tensor.format.block_weights:
            raise self.refusal(f"a block of {whole.tensor.name} straddles its two inputs")
        return [dataclasses.replace(whole, columns=range(i, i + columns)).matrix() for i in (0, columns)]

    def experts(self, block: str, experts: int, hidden: int) -> ExpertShape:
        """The next layer of experts."""
        width = self.size(f"{block}.ffn_down_exps", -1)
        if self.has(f"{block}.ffn_gate_up_exps"):
            inputs = [self.tensor(f"{block}.ffn_gate_up_exps", (experts, 2 * width, hidden))]
        else:
            inputs = [
                self.tensor(f"{block}.ffn_{part}_exps", (experts, width, hidden)) for part in ("gate", "up")
            ]
        gate, up = inputs[0], inputs[-1]
        down = self.tensor(f"{block}.ffn_down_exps", (experts, hidden, width))
        if width % 32:
            raise self.refusal(f"the expert width is {width}, not a multiple of 32")
        if gate.format != up.format:
            raise self.refusal(
                f"{gate.name} is {gate.type_name} and {up.name} is {up.type_name}, not one type"
            )
        matrices = [*(part for tensor in inputs for part in _ranges(tensor, experts, 3 - len(inputs)))]
        self.expert_sources.append(ExpertSource([*matrices, *_ranges(down, experts)], []))
        return ExpertShape(gate.format, down.format, hidden, width)

    def skip(self, prefix: str) -> None:
        """These tensors are left out on purpose."""
        self._used.update(name for name in self._tensors if name.startswith(prefix))

    def check_all_used(self) -> None:
        """A bias or a shared expert that was left out would give wrong answers silently."""
        if unused := [name for name in self._tensors if name not in self._used]:
            raise self.refusal(
                f"it has {len(unused)} tensors that the architecture lacks, such as {unused[0]}"
            )

    def descriptor(self, tensor: Tensor) -> int:
        """Of the open file that holds the tensor."""
        return self.file.files[tensor.path].descriptor

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self._source} cannot run: {reason}", code="unsupported_model")

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._find(name)
        if tensor is None:
            raise self.refusal(f"it lacks the tensor {full_name(name)}")
        # Converters differ over axes of length 1, and over the shape of a gain for several streams.
        is_vector = len(shape) == 1 and math.prod(tensor.shape) == shape[0]
        if not is_vector and [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.refusal(
                f"{tensor.name} has the shape {tensor.shape}, but its metadata implies {shape}"
            )
        self._used.add(tensor.name)
        return tensor

    def _find(self, name: str) -> Tensor | None:
        return self._tensors.get(f"{name}.weight") or self._tensors.get(name)

    def _stored(self, name: str, rows: int, columns: int) -> Stored:
        if columns % 32:
            raise self.refusal(f"{name}.weight has {columns} columns, not a multiple of 32")
        return Stored(self, self.tensor(name, (rows, columns)), np.arange(rows), range(columns))

    def _widened(self, tensor: Tensor) -> NDArray[np.float32]:
        data = self.file.read(tensor)
        if tensor.format == BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return data.view({F32: np.float32, F16: np.float16}[tensor.format]).astype(np.float32)


def _ranges(tensor: Tensor, experts: int, parts: int = 1) -> list[ExpertRange]:
    """Cuts each expert's share of a tensor into equal parts."""
    stride = tensor.nbytes // experts
    return [ExpertRange(tensor, part * stride // parts, stride, stride // parts) for part in range(parts)]
