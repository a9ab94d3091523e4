"""Records the ops of a model. An architecture calls the functions of ops/ once, and gets a Program."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from strata.kernels.abi import ACTIVATION_BLOCK_BYTES, PAGE
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.ngram_table import NgramTable
from strata.kernels.graph.op import Op, OpType
from strata.kernels.graph.program import Limits, Pass, Program
from strata.kernels.quant.formats import Format


@dataclass(frozen=True)
class Matrix:
    tiles: Buffer
    format: Format
    rows: int
    columns: int
    # What is applied to its products; see Epilogue in types.h.
    scale: Buffer | None = None
    bias: Buffer | None = None
    cap: float = 0.0

    def fields(self, operand: "Operand", out: "Rows") -> dict[str, Any]:
        """Of the struct Matrix in ops/dense.h."""
        return {
            "tiles": self.tiles,
            "operand": operand.for_format(self.format),
            "out": out.values,
            "type": self.format.id,
            "rows": self.rows,
            "epilogue": {"scale": self.scale, "bias": self.bias, "cap": self.cap},
        }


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
    normed: bool = False  # whether it is the RMS norm of a residual

    def for_format(self, kind: Format) -> Buffer:
        return self.blocks if kind.quantized else self.values


class Trace:
    def __init__(self, limits: Limits, experts: int, top_k: int, epsilon: float) -> None:
        self.limits = limits
        self.epsilon = epsilon
        self.slot_pages = -(-limits.context // PAGE)
        self.page_table = Buffer(Region.TABLES, 4 * limits.slots * self.slot_pages)
        # Ops fill these in for the program.
        self.experts = ExpertLayout(experts, top_k)
        self.vocabulary = 0
        self.ngrams: NgramTable | None = None
        self.resident_tags: Buffer | None = None
        self._ops: list[Op] = []
        self._passes = {Pass.STEP: self._ops}
        self._shared: dict[Hashable, Buffer] = {}

    @property
    def drafts(self) -> bool:
        """Whether the ops are now the MTP layer's."""
        return Pass.DRAFT in self._passes

    def add(self, kind: OpType, /, **values: Any) -> Op:
        self._ops.append(Op(kind, values))
        return self._ops[-1]

    def add_replay(self, op: Op, **changes: Any) -> None:
        """Repeats a recurrent op in the pass that keeps accepted drafts."""
        self._passes.setdefault(Pass.KEEP, []).append(op.replace(**changes))

    def start_draft_pass(self) -> None:
        """Its first op fetches the hidden state. FOLLOW is the ops from there to the last that has state."""
        self._ops = self._passes[Pass.DRAFT] = []

    def shared(self, key: Hashable, make: Callable[[], Buffer]) -> Buffer:
        """The one buffer that all ops with this key use."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def scratch(self, row_bytes: int, most_rows: int | None = None) -> Buffer:
        return Buffer(Region.SCRATCH, row_bytes, most_rows=most_rows)

    def rows(self, width: int, outputs_only: bool = False) -> Rows:
        values = self.scratch(4 * width, self.limits.logits_rows if outputs_only else None)
        return Rows(values, width, outputs_only=outputs_only)

    def operand(self, width: int, outputs_only: bool = False) -> Operand:
        values = self.rows(width, outputs_only).values
        blocks = self.scratch(width // 32 * ACTIVATION_BLOCK_BYTES, values.most_rows)
        return Operand(values, width, blocks, outputs_only=outputs_only)

    def finish(self) -> Program:
        if self.drafts:
            last = max(index for index, op in enumerate(self._ops) if _has_state(op))
            self._passes[Pass.FOLLOW] = self._ops[1 : last + 1]
        return Program(
            self.limits,
            self._passes,
            self.experts,
            self.page_table,
            self.vocabulary,
            self.ngrams,
            self.resident_tags,
        )


def _has_state(op: Op) -> bool:
    return any(buffer.region in (Region.PAGES, Region.INDEX, Region.STATES) for buffer in op.buffers())
