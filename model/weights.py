"""A model file as a graph sees it: checked settings, and tensors that load when they are needed."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.trace import Matrix
from strata.kernels.quant.formats import BF16, F16, F32, FORMATS, Format
from strata.kernels.quant.reference_formats import unpack
from strata.model.gguf.reader import GgufFile, Tensor, block_of
from strata.shm.errors import InputError
from strata.shm.segment import Bytes

_MOST_MTP_LAYERS = 16
_MOST_MATRIX_ROWS = 1 << 25  # four times DeepSeek V3's
# Keys that change a model's maths, with the values that do not. If the graph never reads one, and it has
# another value, the file is refused.
_NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "attention.value_scale"), (0, 1)),
    **dict.fromkeys(
        ("rope.scale_linear", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (0, 1)
    ),
    **dict.fromkeys(("attention.causal", "ssm.v_head_reordered", "norm_top_k_prob"), (True,)),
    **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp", "leading_dense_block_count"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "router_logit_softcapping", "attention.clamp_kqv"), (0,)),
    **dict.fromkeys(("attention.sliding_window", "attention.shared_kv_layers"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("rope.scaling.yarn_log_multiplier", "rope.scaling.alpha"), (0,)),
    "rope.section_order": ("tyxz",),
}
_ROTATED_WEIGHTS_KEY = "prism.hadamard.version"  # their inputs would have to be rotated alike


@dataclass(frozen=True)
class Stored:
    """Some rows and columns of a tensor in the file."""

    weights: "Weights"
    tensor: Tensor
    rows: NDArray[np.int64]  # ascending
    columns: range
    scale: Tensor | None = None  # one factor for the whole matrix, as NVFP4 has
    bias: Tensor | None = None

    def with_rows(self, which: slice | NDArray[np.bool_]) -> "Stored":
        return dataclasses.replace(self, rows=self.rows[which])

    def matrix(self) -> Matrix:
        return self._matrix(self.tensor.format, self._tiled)

    def float_matrix(self) -> Matrix:
        """The same, widened to float32."""
        return self._matrix(F32, self._tiled_floats)

    def _matrix(self, kind: Format, content: Callable[[], Bytes]) -> Matrix:
        shape = len(self.rows), len(self.columns)
        tiles = Buffer(Region.WEIGHTS, kind.tiled_bytes(*shape), content)
        return Matrix(
            tiles, kind, *shape, self._floats(self.scale, np.arange(1)), self._floats(self.bias, self.rows)
        )

    def _floats(self, tensor: Tensor | None, which: NDArray[np.int64]) -> Buffer | None:
        if tensor is None:
            return None
        return Buffer(Region.WEIGHTS, 4 * len(which), lambda: self.weights.widened(tensor)[which])

    def _tiled(self) -> Bytes:
        kind, first, end = self.tensor.format, int(self.rows[0]), int(self.rows[-1]) + 1
        size = kind.row_bytes(self.tensor.shape[-1])
        data = self.weights.file.read(self.tensor, first * size, (end - first) * size).reshape(-1, size)
        data = data if end - first == len(self.rows) else data[self.rows - first]
        data = np.ascontiguousarray(
            data[:, kind.row_bytes(self.columns.start) : kind.row_bytes(self.columns.stop)]
        )
        return _tiled(kind, data, len(self.rows), len(self.columns))

    def _tiled_floats(self) -> Bytes:
        values = self.weights.widened(self.tensor).reshape(-1, self.tensor.shape[-1])
        values = np.ascontiguousarray(values[self.rows, self.columns.start : self.columns.stop])
        return _tiled(F32, values.view(np.uint8), len(self.rows), len(self.columns))


def _tiled(kind: Format, data: Bytes, rows: int, columns: int) -> Bytes:
    tiles = np.empty(kind.tiled_bytes(rows, columns), np.uint8)
    native.host().tile_matrix(kind.id, native.address(data), rows, columns, native.address(tiles))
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
        self._read_settings: set[str] = set()
        self._matrix_rows = 0
        self.expert_sources: list[ExpertSource] = []  # one for each layer of experts

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """With `layer`, the file may list a value for each layer."""
        value = self.setting(key, default)
        if isinstance(value, list) and layer is not None:
            value = self.integers(key, layer + 1)[layer]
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

    def optional_count(self, key: str) -> int:
        """0 if the key is missing."""
        return self.count(key) if self.setting(key) else 0

    def optional_number(self, key: str) -> float:
        """0 if the key is missing."""
        return self.number(key) if self.setting(key) else 0.0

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
        self._read_settings.add(key)
        return self._metadata.get(f"{self._architecture}.{key}", default)

    def blocks(self) -> tuple[int, range]:
        """The number of ordinary layers, and the blocks of MTP layers that follow them."""
        blocks = self.count("block_count")
        mtp = self.optional_count("nextn_predict_layers")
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

    def floats(self, name: str, *shape: int, transposed: bool = False, factor: float = 1.0) -> Buffer:
        """A norm's weights, a bias, a router or a convolution, widened to float32."""
        tensor = self._typed(name, shape, *FORMATS)

        def content() -> NDArray[np.float32]:
            values = self.widened(tensor) * np.float32(factor)
            return values.reshape(shape).T.copy() if transposed else values

        return Buffer(Region.WEIGHTS, 4 * math.prod(shape), content)

    def optional_floats(self, name: str, *shape: int) -> Buffer | None:
        return self.floats(name, *shape) if self.has(name) else None

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """With the bias and the scale that the file has for it."""
        return self.stored(name, rows, columns).matrix()

    def plain_matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return self._plain(name, rows, columns).matrix()

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """Embeddings, which stay in RAM. Each takes several rows of the result."""
        tensor = self._plain(name, rows, width).tensor
        kind, columns = tensor.format, tensor.format.table_columns
        shape = (rows * width // columns, columns)
        tiles = Buffer(
            Region.HOST_WEIGHTS,
            kind.tiled_bytes(*shape),
            lambda: _tiled(kind, self.file.read(tensor), *shape),
        )
        return Matrix(tiles, kind, *shape)

    def stored(self, name: str, rows: int, columns: int) -> Stored:
        """A matrix from which the caller takes some rows."""
        plain, (scale, bias) = self._plain(name, rows, columns), self._extras(name, (1,), (rows,))
        return dataclasses.replace(plain, scale=scale, bias=bias)

    def head_matrices(self, name: str, heads: int, rows: int, columns: int) -> Matrix:
        """A matrix for each head, stacked."""
        return Stored(
            self, self.tensor(name, (heads, rows, columns)), self._row_numbers(heads * rows), range(columns)
        ).matrix()

    def stacked(self, prefix: str, merged: str, columns: int, **rows: int) -> list[Stored]:
        """Matrices with one input, which a file holds under their own names or as the rows of `merged`."""
        if not self.has(prefix + merged):
            return [self.stored(prefix + name, count, columns) for name, count in rows.items()]
        whole, ends = (
            self.stored(prefix + merged, sum(rows.values()), columns),
            np.cumsum([0, *rows.values()]),
        )
        return [whole.with_rows(slice(*span)) for span in itertools.pairwise(ends)]

    def halves(self, name: str, rows: int, columns: int) -> list[Matrix]:
        """The left and right of a matrix that takes two inputs of `columns` side by side."""
        whole = self.stored(name, rows, 2 * columns)
        if columns % whole.tensor.format.block_weights:
            raise self.refusal(f"a block of {whole.tensor.name} straddles its two inputs")
        left = dataclasses.replace(whole, columns=range(columns))
        return [
            left.matrix(),
            dataclasses.replace(whole, columns=range(columns, 2 * columns), bias=None).matrix(),
        ]

    def experts(self, block: str, experts: int, hidden: int, activation: int, limit: float) -> ExpertShape:
        """The next layer of experts, with the biases and scales that the file has for them."""
        width = self.size(f"{block}.ffn_down_exps", -1)
        # Each tensor's rows and columns for one expert, and how many of gate, up and down it holds.
        stored = {"gate": (width, hidden, 1), "up": (width, hidden, 1)}
        if self.has(f"{block}.ffn_gate_up_exps"):
            stored = {"gate_up": (2 * width, hidden, 2)}
        matrices: list[ExpertRange] = []
        scales: list[ExpertRange | None] = []
        biases: list[ExpertRange | None] = []
        for part, (rows, columns, count) in (stored | {"down": (hidden, width, 1)}).items():
            name = f"{block}.ffn_{part}_exps"
            matrices += _ranges(self.tensor(name, (experts, rows, columns)), experts, count)
            scale, bias = self._extras(name, (experts,), (experts, rows), "F32")
            scales += (_ranges(scale, experts) if scale else [None]) * count
            biases += _ranges(bias, experts, count) if bias else [None] * count
        gate, up, down = (part.tensor for part in matrices)
        if width % 32:
            raise self.refusal(f"the expert width is {width}, not a multiple of 32")
        if gate.format.quantized != up.format.quantized:
            raise self.refusal(f"of {gate.name} and {up.name}, only one is quantized")
        scaled, biased = (tuple(part is not None for part in parts) for parts in (scales, biases))
        shape = ExpertShape(
            gate.format, down.format, hidden, width, up.format, activation, limit, scaled, biased
        )
        places = zip([*scales, *biases], [*shape.scale_offsets, *shape.bias_offsets], strict=True)
        self.expert_sources.append(ExpertSource(matrices, [(part, at) for part, at in places if part]))
        return shape

    def skip(self, *prefixes: str) -> None:
        """These tensors are left out on purpose."""
        self._used.update(name for name in self._tensors if name.startswith(prefixes))

    def check_all_used(self) -> None:
        """A tensor or a setting that was left out would give wrong answers silently."""
        if unused := [name for name in self._tensors if name not in self._used]:
            raise self.refusal(
                f"it has {len(unused)} tensors that the architecture lacks, such as {unused[0]}"
            )
        if _ROTATED_WEIGHTS_KEY in self._metadata:
            raise self.refusal(f"its weights have a Hadamard transform folded in ({_ROTATED_WEIGHTS_KEY})")
        for key in sorted(_NEUTRAL_SETTINGS.keys() - self._read_settings):
            value = self.setting(key, [])
            if not all(
                each in _NEUTRAL_SETTINGS[key] for each in (value if isinstance(value, list) else [value])
            ):
                raise self.refusal(f"it sets {key}, which {self._architecture} does not support")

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

    def _typed(self, name: str, shape: tuple[int, ...], *types: str) -> Tensor:
        tensor, types = self.tensor(name, shape), types or ("F32", "F16", "BF16")
        if tensor.type_name not in types:
            raise self.refusal(f"{tensor.name} is {tensor.type_name}, but must be {' or '.join(types)}")
        return tensor

    def _extras(
        self, name: str, scale_shape: tuple[int, ...], bias_shape: tuple[int, ...], *types: str
    ) -> tuple[Tensor | None, Tensor | None]:
        """A matrix's scale and bias, if it has them."""
        self._used.add(f"{name}.input_scale")  # for hardware that rounds the inputs to FP4 as well
        scale, bias = (
            self._typed(each, shape, *types) if self.has(each) else None
            for each, shape in ((f"{name}.scale", scale_shape), (f"{name}.bias", bias_shape))
        )
        return scale, bias

    def _row_numbers(self, count: int) -> NDArray[np.int64]:
        """The limit keeps a wrong size in a config.json from filling the RAM."""
        self._matrix_rows += count
        if self._matrix_rows > _MOST_MATRIX_ROWS:
            raise self.refusal(
                f"its matrices have more than {_MOST_MATRIX_ROWS:,} rows, without the experts'"
            )
        return np.arange(count)

    def _plain(self, name: str, rows: int, columns: int) -> Stored:
        if columns % 32:
            raise self.refusal(f"{name}.weight has {columns} columns, not a multiple of 32")
        return Stored(self, self.tensor(name, (rows, columns)), self._row_numbers(rows), range(columns))

    def widened(self, tensor: Tensor) -> NDArray[np.float32]:
        data = self.file.read(tensor)
        if tensor.format.quantized:
            parts = unpack(tensor.format, data[None])
            minimums = 0 if parts.minimums is None else parts.minimums[..., None]
            return (
                (parts.scales[..., None] * parts.codes.astype(np.float32) - minimums)
                .astype(np.float32)
                .ravel()
            )
        if tensor.format == BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return data.view({F32: np.float32, F16: np.float16}[tensor.format]).astype(np.float32)


def _ranges(tensor: Tensor, experts: int, parts: int = 1) -> list[ExpertRange]:
    """Cuts each expert's share of a tensor into equal parts."""
    stride = tensor.nbytes // experts
    return [ExpertRange(tensor, part * stride // parts, stride, stride // parts) for part in range(parts)]
