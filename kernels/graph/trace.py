"""The op interface. An architecture calls it once, over the rows of a batch, and gets a Program.

The ops of attention, recurrent layers and residual streams are in files of their own, and take a Trace.
"""

import ctypes
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import (
    ACTIVATION_BLOCK_BYTES,
    LIST_ENTRY_BYTES,
    MAX_LOGITS_ROWS,
    PAGE,
    WORK_BYTES,
    ActivateArgs,
    GatherArgs,
)
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.graph.ngram_table import NgramTable
from strata.kernels.graph.program import Buffer, Limits, Op, Pass, Program, Region
from strata.kernels.quant.formats import Format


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
    outputs_only: bool = field(default=False, kw_only=True)  # it has just the rows that get logits


@dataclass(frozen=True)
class Operand(Rows):
    """Rows that are quantized too, and so can go into a matrix of any format."""

    blocks: Buffer
    normed: tuple[Buffer, Buffer] | None = None  # if it comes from a norm: its input and its gain

    def for_format(self, kind: Format) -> Buffer:
        return self.blocks if kind.quantized else self.values


@dataclass(frozen=True)
class Routing:
    ids: Buffer
    weights: Buffer


class Trace:
    def __init__(self, limits: Limits, experts: int, top_k: int, epsilon: float) -> None:
        self.limits = limits
        self.epsilon = epsilon
        self.slot_pages = -(-limits.context // PAGE)
        self.page_table = Buffer(Region.TABLES, 4 * limits.slots * self.slot_pages)
        self.resident_tags: Buffer | None = None
        self._ops: list[Op] = []
        self._passes = {Pass.STEP: self._ops}
        self._experts = ExpertLayout(experts, top_k)
        self._work = Buffer(Region.TABLES, WORK_BYTES)
        self._last_gate: tuple[Op, Buffer] | None = None  # with the rows from which to prediction the next
        self._ngrams: NgramTable | None = None
        self._vocabulary = 0

    @property
    def drafts(self) -> bool:
        """Whether the ops are now the MTP layer's."""
        return Pass.DRAFT in self._passes

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        out = self.rows(table.columns)
        self.add(
            "embed",
            abi.EmbedArgs,
            table=table.tiles,
            out=out.values,
            type=table.format.id,
            width=out.width,
            scale=scale,
        )
        return out

    def embed_ngrams(self, table: NgramTable) -> Operand:
        out, self._ngrams = self.rows(table.width), table
        self.add(
            "embed",
            abi.EmbedArgs,
            out=out.values,
            type=table.format.id,
            width=out.width,
            by_row=True,
            scale=1.0,
        )
        return self.activate(None, out)

    def norm(self, x: Rows, gain: Buffer, outputs_only: bool = False) -> Operand:
        """RMS norm. With `outputs_only`, of just the rows that get logits."""
        out = dataclasses.replace(self.operand(x.width, outputs_only), normed=(x.values, gain))
        self.add(
            "norm",
            abi.NormArgs,
            x=x.values,
            gain=gain,
            values=out.values,
            blocks=out.blocks,
            width=x.width,
            outputs_only=outputs_only,
            epsilon=self.epsilon,
        )
        return out

    def activate(
        self,
        x: Rows | None,
        y: Rows | None = None,
        *,
        silu: bool = False,
        x_scale: float = 1.0,
        streams: int = 1,
        head_norm: tuple[Buffer, int] | None = None,
        row_gate: Rows | None = None,
    ) -> Operand:
        """sigmoid(row_gate) * the mean over streams of f(x * x_scale) * y, where f is SiLU or the sigmoid.

        `head_norm` is a gain and its length, by which each head of y is normed first.
        """
        shape = x or y
        assert shape
        out = self.operand(shape.width // streams, shape.outputs_only)
        gain, head_dim = head_norm or (None, 0)
        self.add(
            "activate",
            ActivateArgs,
            x=x and x.values,
            y=y and y.values,
            gain=gain,
            row_gate=row_gate and row_gate.values,
            values=out.values,
            blocks=out.blocks,
            width=out.width,
            streams=streams,
            head_dim=head_dim,
            silu=silu,
            outputs_only=out.outputs_only,
            x_scale=x_scale,
            epsilon=self.epsilon,
        )
        return out

    def matmul(self, operand: Operand, *matrices: Matrix, scale: float = 1.0) -> list[Rows]:
        """The products with up to six matrices. Narrower ones take each stream of the operand as a row."""
        streams = operand.width // matrices[0].columns
        outs = [self.rows(streams * matrix.rows, operand.outputs_only) for matrix in matrices]
        self._multiply(operand, list(zip(matrices, outs, strict=True)), scale, accumulate=False)
        return outs

    def add_matmul(self, x: Rows, operand: Operand, matrix: Matrix, scale: float = 1.0) -> None:
        self._multiply(operand, [(matrix, x)], scale, accumulate=True)

    def gate(self, operand: Operand, matrix: Buffer | Matrix) -> Routing:
        """The top k of the router's logits, and the softmax over those. All routers are of one kind."""
        experts, top_k = self._experts.experts, self._experts.top_k
        routing = Routing(self.scratch(2 * top_k), self.scratch(4 * top_k))
        prediction_from, gain = operand.normed or (operand.values, None)
        if self._last_gate:
            self._add_prediction(*self._last_gate, gain, matrix)
        if isinstance(matrix, Matrix):
            own = {"logits": self.matmul(operand, matrix)[0].values}
        else:
            own = {"x": operand.values, "matrix": matrix, "logits": self.scratch(4 * experts)}
        self.add(
            "gate",
            abi.GateArgs,
            router=[own | {"ids": routing.ids}],
            weights=routing.weights,
            routers=1,
            layer=self._experts.layers,
            width=operand.width,
            experts=experts,
            top_k=top_k,
        )
        self._last_gate = self._ops[-1], prediction_from
        return routing

    def add_experts(
        self, x: Rows, operand: Operand, routing: Routing, shape: ExpertShape, scale: float = 1.0
    ) -> None:
        """Adds the next layer of experts' weighted rows to x. Ops since the gate may run beside them."""
        top_k = self._experts.top_k
        self.add(
            "experts",
            abi.ExpertsArgs,
            operand=operand.for_format(shape.gate_up),
            ids=routing.ids,
            weights=routing.weights,
            work=self._work,
            lists=self.scratch(top_k * LIST_ENTRY_BYTES),
            gate_up=self.scratch(top_k * 4 * 2 * shape.width),
            activated=self.scratch(top_k * shape.activated_bytes),
            products=self.scratch(top_k * 4 * shape.hidden),
            x=x.values,
            layer=self._experts.layers,
            scale=scale,
        )
        self._experts.shapes.append(shape)

    def sample(self, logits: Rows) -> None:
        """Ends a pass with a token for each output."""
        candidates, self._vocabulary = self.scratch(8 * logits.width, MAX_LOGITS_ROWS), logits.width
        self.add(
            "sample", abi.SampleArgs, logits=logits.values, candidates=candidates, vocabulary=logits.width
        )

    def start_drafting(self, hidden: Rows) -> None:
        """From here on the ops are the MTP layer's. It reads `hidden` as the step or a draft left it."""
        self._ops = self._passes[Pass.DRAFT] = []
        self._last_gate = None
        carried = Buffer(Region.TABLES, 4 * MAX_LOGITS_ROWS * hidden.width)
        self.add("gather", GatherArgs, source=carried, target=hidden.values, width=hidden.width)

    def carry(self, hidden: Rows) -> None:
        """Keeps the outputs' rows for the next draft."""
        carried = self._ops[0].values["source"]
        self.add(
            "gather", GatherArgs, source=hidden.values, target=carried, width=hidden.width, outputs_only=True
        )

    def finish(self) -> Program:
        if self.drafts:
            self._passes[Pass.FOLLOW] = self._ops[1:]
        return Program(
            self.limits,
            self._passes,
            self._experts,
            self.page_table,
            self._vocabulary,
            self._ngrams,
            self.resident_tags,
        )

    def add(self, name: str, args: type[ctypes.Structure], /, **values: Any) -> Op:
        self._ops.append(Op(name, args, values))
        return self._ops[-1]

    def add_replay(self, op: Op, **changes: Any) -> None:
        """Repeats a recurrent op in the pass that keeps accepted drafts."""
        self._passes.setdefault(Pass.KEEP, []).append(Op(op.name, op.args, op.values | changes))

    def scratch(self, row_bytes: int, most_rows: int | None = None) -> Buffer:
        return Buffer(Region.SCRATCH, row_bytes, most_rows=most_rows)

    def rows(self, width: int, outputs_only: bool = False) -> Rows:
        return Rows(
            self.scratch(4 * width, MAX_LOGITS_ROWS if outputs_only else None),
            width,
            outputs_only=outputs_only,
        )

    def operand(self, width: int, outputs_only: bool = False) -> Operand:
        values = self.rows(width, outputs_only).values
        blocks = self.scratch(width // 32 * ACTIVATION_BLOCK_BYTES, values.most_rows)
        return Operand(values, width, blocks, outputs_only=outputs_only)

    def _add_prediction(
        self, gate: Op, residual: Buffer, gain: Buffer | None, matrix: Buffer | Matrix
    ) -> None:
        """Has the last layer's gate run this layer's router too. A norm's factor changes no ranking."""
        logits, ids = self.scratch(4 * self._experts.experts), self.scratch(2 * self._experts.top_k)
        router = {"logits": logits, "ids": ids}
        if isinstance(matrix, Matrix):
            product = self._ops[self._ops.index(gate) - 1].values
            product["matrix"].append(product["matrix"][0] | {"tiles": matrix.tiles, "out": logits})
            product["matrices"] = 2
        else:
            router |= {"x": residual, "matrix": matrix} | ({"gain": gain} if gain else {})
        gate.values["router"].append(router)
        gate.values["routers"] = 2
        next(op for op in reversed(self._ops) if op.name == "experts").values["predictions"] = ids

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
        self.add(
            "matmul",
            abi.MatmulArgs,
            matrix=matrices,
            matrices=len(matrices),
            columns=products[0][0].columns,
            streams=operand.width // products[0][0].columns,
            outputs_only=operand.outputs_only,
            accumulate=accumulate,
            scale=scale,
        )
