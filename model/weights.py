"""A model file as an architecture sees it: checked numbers, and tensors that load when they are needed."""

import ctypes
import dataclasses
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.graph.program import Buffer, Region
from strata.kernels.graph.trace import Matrix
from strata.kernels.quant.formats import BF16, F16, F32
from strata.model.gguf.reader import GgufFile, Tensor
from strata.shm.errors import InputError
from strata.shm.segment import Bytes


@dataclass(frozen=True)
class Stored:
    """Some rows and columns of a tensor in the file."""

    file: GgufFile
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
        data = self.file.read(self.tensor, first * size, (end - first) * size).reshape(-1, size)
        data = data if end - first == len(self.rows) else data[self.rows - first]
        data = np.ascontiguousarray(
            data[:, kind.row_bytes(self.columns.start) : kind.row_bytes(self.columns.stop)]
        )
        tiles = np.empty(kind.tiled_bytes(len(self.rows), len(self.columns)), np.uint8)
        native.host().tile_matrix(
            kind.id, native.address(data), len(self.rows), len(self.columns), native.address(tiles)
        )
        return tiles


class Weights:
    """Tensors are named without their `.weight`."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._expert_tensors: list[list[Tensor]] = []  # by layer: gate and up, apart or merged, and down
        self._used: set[str] = set()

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
        return self.file.metadata.get(f"{self.file.architecture}.{key}", default)

    def shape(self, name: str) -> tuple[int, ...] | None:
        tensor = self._find(name)
        return tensor.shape if tensor else None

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
        if self.shape(prefix + merged) is None:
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
        width = (self.shape(f"{block}.ffn_down_exps") or (0,))[-1]
        if self.shape(f"{block}.ffn_gate_up_exps"):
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
        self._expert_tensors.append([*inputs, down])
        return ExpertShape(gate.format, down.format, hidden, width)

    def skip(self, prefix: str) -> None:
        """These tensors are left out on purpose."""
        self._used.update(name for name in self.file.tensors if name.startswith(prefix))

    def check_all_used(self) -> None:
        """A bias or a shared expert that was left out would give wrong answers silently."""
        if unused := [name for name in self.file.tensors if name not in self._used]:
            raise self.refusal(
                f"it has {len(unused)} tensors that the architecture lacks, such as {unused[0]}"
            )

    def load_experts(
        self, layout: ExpertLayout, arena: Bytes, threads: int, progress: Callable[[int], None]
    ) -> None:
        layers = layout.native_layers()

        def load(key: int) -> int:
            index, expert = divmod(key, layout.experts)
            layer = layers[index]
            sizes = [(tensor, tensor.nbytes // layout.experts) for tensor in self._expert_tensors[index]]
            parts = [self.file.read(tensor, expert * size, size) for tensor, size in sizes]
            if len(parts) == 2:
                parts[:1] = np.split(parts[0], 2)
            target = native.address(arena) + layer.offset + expert * layer.blob_bytes
            native.host().tile_expert(ctypes.byref(layer), *map(native.address, parts), target)
            return int(layer.blob_bytes)

        with ThreadPoolExecutor(threads) as pool:
            done = 0
            for key, size in enumerate(pool.map(load, range(layout.layers * layout.experts))):
                done += size
                if (key + 1) % layout.experts == 0:
                    progress(done)

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.file.paths[0]} cannot run: {reason}", code="unsupported_model")

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._find(name)
        if tensor is None:
            raise self.refusal(f"it lacks the tensor {name}.weight")
        # Converters differ over axes of length 1, and over the shape of a gain for several streams.
        is_vector = len(shape) == 1 and math.prod(tensor.shape) == shape[0]
        if not is_vector and [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.refusal(
                f"{tensor.name} has the shape {tensor.shape}, but its metadata implies {shape}"
            )
        self._used.add(tensor.name)
        return tensor

    def _find(self, name: str) -> Tensor | None:
        return self.file.tensors.get(f"{name}.weight") or self.file.tensors.get(name)

    def _stored(self, name: str, rows: int, columns: int) -> Stored:
        if columns % 32:
            raise self.refusal(f"{name}.weight has {columns} columns, not a multiple of 32")
        return Stored(self.file, self.tensor(name, (rows, columns)), np.arange(rows), range(columns))

    def _widened(self, tensor: Tensor) -> NDArray[np.float32]:
        data = self.file.read(tensor)
        if tensor.format == BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return data.view({F32: np.float32, F16: np.float16}[tensor.format]).astype(np.float32)
