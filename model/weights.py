"""A model file as an architecture sees it: checked numbers, and tensors that load when they are needed."""

import ctypes
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.experts import ExpertLayout, ExpertShape
from strata.kernels.formats import BF16, F16, F32
from strata.kernels.program import Buffer, Region
from strata.kernels.trace import Matrix
from strata.model.gguf_file import GgufFile, Tensor
from strata.shm.errors import InputError
from strata.shm.segment import Bytes


class Weights:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._expert_tensors: list[list[Tensor]] = []  # by layer: gate, up, down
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

    def setting(self, key: str, default: object = None) -> object:
        return self._file.metadata.get(f"{self._file.architecture}.{key}", default)

    def shape(self, name: str) -> tuple[int, ...] | None:
        tensor = self._file.tensors.get(f"{name}.weight")
        return tensor.shape if tensor else None

    def floats(self, name: str, *shape: int) -> Buffer:
        """A norm's gain or a router, widened to float32."""
        tensor = self._tensor(name, shape)
        if tensor.format.quantized:
            raise self.refusal(f"{tensor.name} is {tensor.type_name}, but must be F32, F16 or BF16")
        return Buffer(Region.WEIGHTS, 4 * math.prod(shape), functools.partial(self._widened, tensor))

    def matrix(self, name: str, rows: int, columns: int, region: Region = Region.WEIGHTS) -> Matrix:
        tensor = self._tensor(name, (rows, columns))
        tiles = Buffer(
            region, tensor.format.tiled_bytes(rows, columns), functools.partial(self._tiled, tensor)
        )
        return Matrix(tiles, tensor.format, rows, columns)

    def experts(self, block: str, experts: int, hidden: int) -> ExpertShape:
        """The next layer of experts."""
        width = (self.shape(f"{block}.ffn_down_exps") or (0,))[-1]
        gate, up = (
            self._tensor(f"{block}.ffn_{part}_exps", (experts, width, hidden)) for part in ("gate", "up")
        )
        down = self._tensor(f"{block}.ffn_down_exps", (experts, hidden, width))
        if width % 32:
            raise self.refusal(f"the expert width is {width}, not a multiple of 32")
        if gate.format != up.format:
            raise self.refusal(
                f"{gate.name} is {gate.type_name} and {up.name} is {up.type_name}, not one type"
            )
        self._expert_tensors.append([gate, up, down])
        return ExpertShape(gate.format, down.format, hidden, width)

    def check_all_used(self) -> None:
        """A bias or a shared expert that was left out would give wrong answers silently."""
        if unused := [name for name in self._file.tensors if name not in self._used]:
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
            parts = [self._file.read(tensor, expert * size, size) for tensor, size in sizes]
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
        return InputError(f"{self._file.paths[0]} cannot run: {reason}", code="unsupported_model")

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._file.tensors.get(f"{name}.weight")
        if tensor is None:
            raise self.refusal(f"it lacks the tensor {name}.weight")
        if tensor.shape != shape:
            raise self.refusal(
                f"{tensor.name} has the shape {tensor.shape}, but its metadata implies {shape}"
            )
        self._used.add(tensor.name)
        return tensor

    def _widened(self, tensor: Tensor) -> NDArray[np.float32]:
        data = self._file.read(tensor)
        if tensor.format == BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return data.view({F32: np.float32, F16: np.float16}[tensor.format]).astype(np.float32)

    def _tiled(self, tensor: Tensor) -> Bytes:
        data, tiles = self._file.read(tensor), np.empty(tensor.format.tiled_bytes(*tensor.shape), np.uint8)
        native.host().tile_matrix(
            tensor.format.id, native.address(data), *tensor.shape, native.address(tiles)
        )
        return tiles
