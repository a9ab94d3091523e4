"""Expert prediction: each gate also runs the next layer's router, so that the planner can prefetch.

The residual changes little from one layer to the next, so that router often chooses now what it will choose
then. It gets this layer's residual through the next layer's norm and, where the residual has several streams,
with the shares that the next layer has recently taken of them. A prediction steers only copies, and never
changes a result.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from strata.kernels.abi import MIXED_STREAMS
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import Op, Role
from strata.kernels.ops.dense import MATMUL, NORM
from strata.kernels.ops.gated_read import GATED_READ
from strata.kernels.ops.mixed_streams import READ_STREAMS


@dataclass(frozen=True)
class _Layer:
    gate: Op
    experts: Op
    product: Op | None  # that makes the logits, unless the router is float32
    source: Op | None  # the norm or the gated read that makes the router's input

    @property
    def router(self) -> dict[str, Any]:
        router: dict[str, Any] = self.gate.values["router"][0]
        return router


class _Changes(dict[Op, Op]):
    def add(self, op: Op, **values: Any) -> None:
        self[op] = self.get(op, op).replace(**values)


def predict_experts(ops: list[Op]) -> dict[Op, Op]:
    """Returns the replacement for each op that changes."""
    changes, reads = _Changes(), [op for op in ops if op.type is READ_STREAMS]
    for layer, following in itertools.pairwise(_layers(ops)):
        if _router_type(layer) != _router_type(following):
            continue
        own = layer.router
        logits, ids = dataclasses.replace(own["logits"]), dataclasses.replace(own["ids"])
        router = following.router | {"logits": logits, "ids": ids}
        inputs = _predict_input(layer.source, following.source, reads, changes)
        if layer.product and following.product:
            (matrix,), (other,) = layer.product.values["matrix"], following.product.values["matrix"]
            both = [matrix, other | {"operand": inputs.get("x", matrix["operand"]), "out": logits}]
            changes.add(layer.product, matrix=both, matrices=2)
        else:
            router |= inputs or {"x": own["x"]}
        changes.add(layer.gate, router=[own, router], routers=2)
        changes.add(layer.experts, predictions=ids)
    return changes


def _predict_input(
    source: Op | None, following: Op | None, reads: list[Op], changes: _Changes
) -> dict[str, Buffer]:
    """The Router's fields that read this layer's residual as the next layer will, if that is known."""
    if not source or not following or source.type is not following.type:
        return {}
    if source.type is GATED_READ:
        gain = following.values["streams"]["gain"]
        x, usual = dataclasses.replace(source.values["values"]), Buffer(Region.TABLES, gain.size)
        changes.add(source, prediction={"gain": gain, "usual_gates": usual, "values": x})
        changes.add(following, usual_gates=usual)
        return {"x": x}
    x, outs = source.values["x"], [read.values["out"] for read in reads]
    if x in outs and outs[outs.index(x) :][2:3] == [following.values["x"]]:
        own, between, last = reads[outs.index(x) :][:3]
        x, usual = dataclasses.replace(x), Buffer(Region.TABLES, 4 * MIXED_STREAMS)
        changes.add(own, prediction={"usual_shares": usual, "values": x})
        mixes = {"first_mix": own.values["coefficients"], "second_mix": between.values["coefficients"]}
        changes.add(last, usual=mixes | {"shares": usual})
    return {"x": x, "gain": following.values["gain"]}


def _router_type(layer: _Layer) -> int | None:
    return layer.product.values["matrix"][0]["type"] if layer.product else None


def _layers(ops: list[Op]) -> list[_Layer]:
    sources = {op.values["values"]: op for op in ops if op.type in (NORM, GATED_READ)}
    products = {op.values["matrix"][0]["out"]: op for op in ops if op.type is MATMUL}
    gates, experts = ([op for op in ops if op.type.role is role] for role in (Role.GATE, Role.EXPERTS))
    layers = []
    for gate, each in zip(gates, experts, strict=True):
        router = gate.values["router"][0]
        product = products.get(router["logits"])
        x = product.values["matrix"][0]["operand"] if product else router["x"]
        layers.append(_Layer(gate, each, product, sources.get(x)))
    return layers
