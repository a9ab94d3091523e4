"""Cuts a program into stages. A cut lies after a layer's experts, whatever the architecture."""

import dataclasses
import itertools
from typing import Any

from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.op import Op, Role, Runtime
from strata.kernels.graph.program import Pass, Program


def layer_ops(program: Program) -> list[list[Op]]:
    """A step's ops by layer. The first also has the embedding, and the last the head."""
    ops = program.passes[Pass.STEP]
    cuts = [index + 1 for index, op in enumerate(ops) if op.type.role is Role.EXPERTS][:-1]
    return [ops[start:end] for start, end in itertools.pairwise([0, *cuts, len(ops)])]


def stage_program(program: Program, layers: range) -> Program:
    """A program of its own for these layers, which it numbers from 0. The last stage gets the drafter too."""
    by_layer = layer_ops(program)
    before, own, after = (
        list(itertools.chain(*by_layer[part]))
        for part in (slice(layers.start), slice(layers.start, layers.stop), slice(layers.stop, None))
    )
    passes = {Pass.STEP: own}
    states = set(_buffers(own, Region.STATES))
    if replays := [op for op in program.passes.get(Pass.KEEP, ()) if states.intersection(op.buffers())]:
        passes[Pass.KEEP] = replays
    if not after:
        passes |= {kind: ops for kind, ops in program.passes.items() if kind in (Pass.FOLLOW, Pass.DRAFT)}

    copier = _Copier(layers.start)
    passes = {kind: [copier.op(op) for op in ops] for kind, ops in passes.items()}
    experts, tags = program.experts, program.resident_tags
    return Program(
        program.limits,
        passes,
        ExpertLayout(
            experts.experts, experts.top_k, experts.shapes[layers.start : layers.stop if after else None]
        ),
        copier.value(program.page_table),
        1 if after else program.vocabulary,
        program.ngrams if any(op.needs(Runtime.NGRAM_TILES) for op in own) else None,
        copier.buffers.get(tags) if tags else None,
        received=copier.value(_crossing(before, own + after)),
        sent=copier.value(_crossing(before + own, after)),
    )


def _crossing(before: list[Op], after: list[Op]) -> list[Buffer]:
    later = set(_buffers(after, Region.SCRATCH))
    return [buffer for buffer in _buffers(before, Region.SCRATCH) if buffer in later]


def _buffers(ops: list[Op], region: Region) -> list[Buffer]:
    return list(dict.fromkeys(buffer for op in ops for buffer in op.buffers() if buffer.region is region))


class _Copier:
    """A program decides where its buffers lie, so each needs its own."""

    def __init__(self, first_layer: int) -> None:
        self.buffers: dict[Buffer, Buffer] = {}
        self._first_layer = first_layer

    def op(self, op: Op) -> Op:
        values = self.value(op.values)
        if op.type.role:
            values["layer"] -= self._first_layer
        return dataclasses.replace(op, values=values)

    def value(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            return self.buffers.setdefault(value, dataclasses.replace(value))
        if isinstance(value, dict):
            return {name: self.value(item) for name, item in value.items()}
        return [self.value(item) for item in value] if isinstance(value, list) else value
