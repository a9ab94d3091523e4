"""The op interface. An architecture calls it once, over the rows of a window, and gets a Program."""

import ctypes
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.abi import ACTIVATION_BLOCK_BYTES, MAX_OUTPUTS, NARROW_ROWS, PAGE, PARTIAL_TAIL
from strata.kernels.experts import ExpertLayout, ExpertShape
from strata.kernels.formats import Format
from strata.kernels.kv_layout import KvLayout
from strata.kernels.program import Buffer, Limits, Op, Program, Region

_WORK_BYTES, _LIST_ENTRY_BYTES = 132 * 1024, 20  # see cuda/work.cuh


@dataclass(frozen=True)
class Matrix:
    tiles: Buffer
    format: Format
    rows: int
    columns: int


@dataclass(frozen=True)
class Rows:
    """float32 [rows][width]"""

    values: Buffer
    width: int


@dataclass(frozen=True)
class Operand(Rows):
    """Rows that are quantized too, and so can go into a matrix of any format."""

    blocks: Buffer
    outputs_only: bool = False
    normed: tuple[Buffer, Buffer] | None = None  # if it comes from a norm: its input and its gain

    def for_format(self, kind: Format) -> Buffer:
        return self.blocks if kind.quantized else self.values


@dataclass(frozen=True)
class Routing:
    ids: Buffer
    weights: Buffer


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_base: float
    adjacent_pairs: bool  # rotates (2i, 2i + 1) rather than (i, i + head_dim / 2)


class Trace:
    def __init__(self, limits: Limits, experts: int, top_k: int, epsilon: float) -> None:
        self._limits = limits
        self._epsilon = epsilon
        self._ops: list[Op] = []
        self._experts = ExpertLayout(experts, top_k)
        self._slot_pages = -(-limits.context // PAGE)
        self._page_table = Buffer(Region.TABLES, 4 * limits.slots * self._slot_pages)
        self._work = Buffer(Region.TABLES, _WORK_BYTES)
        self._last_gate: tuple[Op, Buffer] | None = None  # with the residual that it normed
        self._rotations: dict[Attention, Buffer] = {}
        self._kv = KvLayout(0, limits.int8_kv)

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        out = self._rows(table.columns)
        self._add(
            "embed",
            abi.EmbedArgs,
            table=table.tiles,
            out=out.values,
            type=table.format.id,
            width=out.width,
            scale=scale,
        )
        return out

    def norm(self, x: Rows, gain: Buffer, outputs_only: bool = False) -> Operand:
        """RMS norm. With `outputs_only`, of just the rows that get logits."""
        out = dataclasses.replace(self._operand(x.width, outputs_only), normed=(x.values, gain))
        self._add(
            "norm",
            abi.NormArgs,
            x=x.values,
            gain=gain,
            values=out.values,
            blocks=out.blocks,
            width=x.width,
            outputs_only=outputs_only,
            epsilon=self._epsilon,
        )
        return out

    def matmul(self, operand: Operand, *matrices: Matrix, scale: float = 1.0) -> list[Rows]:
        """The products with up to three matrices."""
        outs = [self._rows(matrix.rows, operand.outputs_only) for matrix in matrices]
        self._multiply(operand, list(zip(matrices, outs, strict=True)), scale, accumulate=False)
        return outs

    def add_matmul(self, x: Rows, operand: Operand, matrix: Matrix, scale: float = 1.0) -> None:
        self._multiply(operand, [(matrix, x)], scale, accumulate=True)

    def attention(
        self,
        shape: Attention,
        queries: Rows,
        keys: Rows,
        values: Rows,
        query_gain: Buffer | None = None,
        key_gain: Buffer | None = None,
    ) -> Operand:
        """Norms each head if it has a gain, rotates, appends to this layer's KV, and attends causally."""
        if shape not in self._rotations:
            content = functools.partial(_rotations, shape, self._limits.context)
            self._rotations[shape] = Buffer(
                Region.WEIGHTS, 4 * self._limits.context * shape.head_dim, content
            )
        self._kv = KvLayout(shape.head_dim, self._limits.int8_kv)
        partials = shape.heads * self._slot_pages * (shape.head_dim + PARTIAL_TAIL)
        out = self._operand(queries.width)
        self._add(
            "attention",
            abi.AttentionArgs,
            queries=queries.values,
            keys=keys.values,
            new_values=values.values,
            query_gain=query_gain,
            key_gain=key_gain,
            rotations=self._rotations[shape],
            page_table=self._page_table,
            cache=Buffer(Region.PAGES, 2 * shape.kv_heads * self._kv.head_bytes),
            partials=Buffer(Region.SCRATCH, 4 * partials, most_rows=NARROW_ROWS),
            values=out.values,
            blocks=out.blocks,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            slot_pages=self._slot_pages,
            int8=self._kv.int8,
            adjacent_pairs=shape.adjacent_pairs,
            epsilon=self._epsilon,
            scale=shape.scale,
        )
        return out

    def gate(self, operand: Operand, matrix: Buffer) -> Routing:
        """The top k of the router's logits, and the softmax over those."""
        experts, top_k = self._experts.experts, self._experts.top_k
        routing = Routing(self._scratch(2 * top_k), self._scratch(4 * top_k))
        own = {
            "x": operand.values,
            "matrix": matrix,
            "logits": self._scratch(4 * experts),
            "ids": routing.ids,
        }
        if operand.normed and self._last_gate:
            self._add_guess(*self._last_gate, operand.normed[1], matrix)
        self._add(
            "gate",
            abi.GateArgs,
            router=[own],
            weights=routing.weights,
            routers=1,
            layer=self._experts.layers,
            width=operand.width,
            experts=experts,
            top_k=top_k,
        )
        self._last_gate = (self._ops[-1], operand.normed[0]) if operand.normed else None
        return routing

    def add_experts(
        self, x: Rows, operand: Operand, routing: Routing, shape: ExpertShape, scale: float = 1.0
    ) -> None:
        """Adds the next layer of experts' weighted rows to x."""
        top_k = self._experts.top_k
        self._add(
            "experts",
            abi.ExpertsArgs,
            operand=operand.for_format(shape.gate_up),
            ids=routing.ids,
            weights=routing.weights,
            work=self._work,
            lists=self._scratch(top_k * _LIST_ENTRY_BYTES),
            gate_up=self._scratch(top_k * 4 * 2 * shape.width),
            activated=self._scratch(top_k * shape.activated_bytes),
            products=self._scratch(top_k * 4 * shape.hidden),
            x=x.values,
            layer=self._experts.layers,
            scale=scale,
        )
        self._experts.shapes.append(shape)

    def pick(self, logits: Rows) -> Program:
        """Ends the step with a token for each output."""
        candidates = self._scratch(8 * logits.width, outputs_only=True)
        self._add("pick", abi.PickArgs, logits=logits.values, candidates=candidates, vocabulary=logits.width)
        return Program(
            self._limits,
            self._ops,
            self._experts,
            self._page_table,
            logits.values,
            logits.width,
            self._kv,
        )

    def _add_guess(self, gate: Op, residual: Buffer, gain: Buffer, matrix: Buffer) -> None:
        """Has the last layer's gate run this layer's router too. A norm's factor changes no ranking."""
        logits, ids = self._scratch(4 * self._experts.experts), self._scratch(2 * self._experts.top_k)
        gate.values["router"].append(
            {"x": residual, "gain": gain, "matrix": matrix, "logits": logits, "ids": ids}
        )
        gate.values["routers"] = 2
        next(op for op in reversed(self._ops) if op.name == "experts").values["guesses"] = ids

    def _multiply(
        self, operand: Operand, products: list[tuple[Matrix, Rows]], scale: float, accumulate: bool
    ) -> None:
        matrices = [
            {
                "tiles": matrix.tiles,
                "operand": operand.for_format(matrix.format),
                "out": out.values,
                "type": matrix.format.id,
                "rows": matrix.rows,
            }
            for matrix, out in products
        ]
        self._add(
            "matmul",
            abi.MatmulArgs,
            matrix=matrices,
            matrices=len(matrices),
            columns=operand.width,
            outputs_only=operand.outputs_only,
            accumulate=accumulate,
            scale=scale,
        )

    def _add(self, name: str, args: type[ctypes.Structure], /, **values: Any) -> None:
        self._ops.append(Op(name, args, values))

    def _scratch(self, row_bytes: int, outputs_only: bool = False) -> Buffer:
        return Buffer(Region.SCRATCH, row_bytes, most_rows=MAX_OUTPUTS if outputs_only else None)

    def _rows(self, width: int, outputs_only: bool = False) -> Rows:
        return Rows(self._scratch(4 * width, outputs_only), width)

    def _operand(self, width: int, outputs_only: bool = False) -> Operand:
        blocks = self._scratch(width // 32 * ACTIVATION_BLOCK_BYTES, outputs_only)
        return Operand(self._scratch(4 * width, outputs_only), width, blocks, outputs_only)


def _rotations(shape: Attention, positions: int) -> NDArray[np.float32]:
    table = np.empty((positions, shape.head_dim), np.float32)
    native.host().fill_rotations(shape.rope_base, positions, shape.head_dim, native.address(table))
    return table
