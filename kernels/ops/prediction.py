"""Expert prediction: each gate also runs the next layer's router, so that the planner can prefetch.

The residual changes little from one layer to the next, so that router often chooses now what it will choose
then. A prediction steers only copies, and never changes a result.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from strata.kernels.graph.op import Op, Role
from strata.kernels.ops.dense import MATMUL, NORM


@dataclass(frozen=True)
class _Layer:
    gate: Op
    experts: Op
    norm: Op | None  # that makes the input of a float32 router
    product: Op | None  # that makes the logits of any other router

    @property
    def router(self) -> dict[str, Any]:
        router: dict[str, Any] = self.gate.values["router"][0]
        return router


def predict_experts(ops: list[Op]) -> dict[Op, Op]:
    """Returns the replacement for each op that changes."""
    changes: dict[Op, Op] = {}
    for layer, following in itertools.pairwise(_layers(ops)):
        own = layer.router
        logits, ids = dataclasses.replace(own["logits"]), dataclasses.replace(own["ids"])
        router = following.router | {"logits": logits, "ids": ids}
        if layer.product and following.product:
            (matrix,), (other,) = layer.product.values["matrix"], following.product.values["matrix"]
            if matrix["type"] != other["type"]:
                continue
            both = [matrix, other | {"operand": matrix["operand"], "out": logits}]
            changes[layer.product] = layer.product.replace(matrix=both, matrices=2)
        elif layer.product or following.product:
            continue
        elif layer.norm and following.norm:  # the next layer's own norm, on this layer's residual
            router |= {"x": layer.norm.values["x"], "gain": following.norm.values["gain"]}
        else:
            router["x"] = own["x"]
        changes[layer.gate] = layer.gate.replace(router=[own, router], routers=2)
        changes[layer.experts] = layer.experts.replace(predictions=ids)
    return changes


def _layers(ops: list[Op]) -> list[_Layer]:
    norms = {op.values["values"]: op for op in ops if op.type is NORM}
    products = {op.values["matrix"][0]["out"]: op for op in ops if op.type is MATMUL}
    gates, experts = ([op for op in ops if op.type.role is role] for role in (Role.GATE, Role.EXPERTS))
    routers = [gate.values["router"][0] for gate in gates]
    return [
        _Layer(gate, each, norms.get(router.get("x")), products.get(router["logits"]))
        for gate, each, router in zip(gates, experts, routers, strict=True)
    ]
