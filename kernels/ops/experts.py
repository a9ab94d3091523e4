"""A mixture of experts: the gate that routes each row, and the experts that it chooses."""

from dataclasses import asdict, dataclass
from typing import Any

from strata.kernels import abi
from strata.kernels.cuda.expert_gemv_launches import cached_module, launch_cached, needs_no_plan
from strata.kernels.cuda.expert_launches import expert_modules, launch_combine, launch_experts
from strata.kernels.cuda.gate_launches import fits_shared, gate_modules, launch_routers
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.op import OpType, Role, Runtime
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.dense import NORM, matmul
from strata.kernels.ops.prediction import predict_experts
from strata.kernels.quant import reference as quant_reference


@dataclass(frozen=True)
class Routing:
    ids: Buffer  # int16 [rows][top_k]
    weights: Buffer  # float32 [rows][top_k]


@dataclass(frozen=True)
class RoutingRule:
    """See GateArgs."""

    scoring: int = abi.SOFTMAX_SCORING
    normalizes: bool = True
    groups: int = 1
    kept_groups: int = 1


def gate(
    ops: Trace,
    operand: Operand,
    matrix: Buffer | Matrix,
    bias: Buffer | None = None,
    selection_bias: Buffer | None = None,
    rule: RoutingRule | None = None,
    by_token: Buffer | None = None,
) -> Routing:
    """Chooses each row's experts. By default those are the top k logits, with the softmax over them."""
    layout = ops.experts
    routing = Routing(ops.scratch(2 * layout.top_k), ops.scratch(4 * layout.top_k))
    router: dict[str, Any] = {
        "ids": routing.ids,
        "bias": bias,
        "selection_bias": selection_bias,
        "by_token": by_token,
    }
    if isinstance(matrix, Matrix):
        assert bias is None
        router["logits"] = matmul(ops, operand, matrix)[0].values
    else:
        router |= {"x": operand.values, "matrix": matrix, "logits": ops.scratch(4 * layout.experts)}
    ops.add(
        GATE,
        router=[router],
        weights=routing.weights,
        offsets=Runtime.EXPERT_OFFSETS,
        routers=1,
        layer=layout.layers,
        width=operand.width,
        experts=layout.experts,
        top_k=layout.top_k,
        route_prior=Runtime.ROUTE_PRIOR,
        **asdict(rule or RoutingRule()),
        epsilon=ops.epsilon,
    )
    return routing


def add_experts(
    ops: Trace,
    x: Rows,
    operand: Operand,
    routing: Routing,
    shape: ExpertShape,
    scale: float = 1.0,
    replaces: bool = False,
) -> None:
    """Adds the chosen experts' weighted rows to x, or with `replaces` stores their sum there.

    The ops since the gate may run beside the experts.
    """
    layout, top_k = ops.experts, ops.experts.top_k
    ops.add(
        EXPERTS,
        exchange=Runtime.EXCHANGE,
        shape=Runtime.EXPERT_LAYER,
        arena=Runtime.ARENA,
        cache=Runtime.EXPERT_CACHE,
        offsets=Runtime.EXPERT_OFFSETS,
        operand=operand.for_format(shape.gate),
        ids=routing.ids,
        weights=routing.weights,
        work=ops.shared(EXPERTS, lambda: Buffer(Region.TABLES, abi.WORK_BYTES)),
        lists=ops.scratch(top_k * abi.LIST_ENTRY_BYTES),
        gate_up=ops.scratch(top_k * shape.gate_up_bytes),
        activated=ops.scratch(top_k * shape.activated_bytes),
        products=ops.scratch(top_k * 4 * shape.hidden),
        x=x.values,
        max_entries=Runtime.MAX_ENTRIES,
        layer=layout.layers,
        scale=scale,
        replaces=replaces,
    )
    layout.shapes.append(shape)


def _launch_gate(cuda: Launcher, args: abi.GateArgs) -> None:
    """Launches all up to the gate's experts too, and the norm after them if it can be fused."""
    launch_routers(cuda, args)
    experts = next(each for kind, each in cuda.waiting if kind is EXPERTS)
    if needs_no_plan(cuda, experts):
        cuda.launch_until(Role.EXPERTS)
        cuda.waiting.popleft()
        launch_cached(cuda, experts, args)
        return
    launch_experts(cuda, experts, args)
    cuda.waiting.popleft()
    norm = cuda.take(
        NORM, lambda norm: not norm.outputs_only and norm.x == experts.x and fits_shared(cuda, norm.width)
    )
    launch_combine(cuda, experts, norm)


def _launch_alone(cuda: Launcher, args: abi.ExpertsArgs) -> None:
    raise TypeError("experts must follow a gate, which launches them")


def _modules(args: abi.ExpertsArgs, target: Target) -> list[Module]:
    layout = target.program.experts
    shape = layout.shapes[args.layer]
    return [*expert_modules(layout, shape), cached_module(layout, shape)]


GATE = OpType(
    name="gate",
    args=abi.GateArgs,
    modules=gate_modules,
    launch=_launch_gate,
    reference=reference.gate,
    role=Role.GATE,
    predict=predict_experts,
)
EXPERTS = OpType(
    name="experts",
    args=abi.ExpertsArgs,
    modules=_modules,
    launch=_launch_alone,
    reference=quant_reference.expert,
    role=Role.EXPERTS,
)
