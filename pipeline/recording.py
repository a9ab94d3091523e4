"""An engine that records its run, for `strata run --report`, and the form in which a report holds that."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.abi import MAX_ENDPOINTS
from strata.kernels.offload.exchange import DIRECT, Exchange
from strata.kernels.profiler import recording as lanes
from strata.kernels.transfers.schedule import TRANSFER, Phase
from strata.pipeline.engine import Engine
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes
from strata.workers.memory_plan import EXCHANGE, MemoryPlan
from strata.workers.specs import CPU_EXPERTS, PLANNER

VERSION = 1
HOST = "host"

Activity = Literal[
    "step", "plan", "await plan", "experts", "await rows", "combine",
    "fetch", "fill", "rows in", "rows out", "hand in", "hand on",
]  # fmt: skip
Count = Annotated[int, Meta(ge=0, le=2**53)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Endpoint = Annotated[int, Meta(ge=0, lt=MAX_ENDPOINTS)]


class Span(Struct, array_like=True):
    activity: Activity
    step: Count
    layer: Count
    start_ns: Count  # from the run's first step
    duration_ns: Count
    late_ns: Count  # how much earlier it could have started
    amount: Count  # a transfer's bytes, or a step's rows


class Worker(Struct):
    name: str
    partner: str  # where its rows come from and go to
    spans: list[Span]


class Transfer(Struct, array_like=True):
    source: Endpoint
    targets: list[Endpoint]
    address: Count
    bytes: Count


class CapturedPhase(Struct, kw_only=True):
    endpoints: list[str]
    step: Count
    layer: Count
    rows: Count
    schedule_ns: Count  # what the planner took to list and schedule it
    horizon_ns: Count  # at the link's measured speed
    fingerprint: str
    transfers: list[Transfer]
    dependencies: list[tuple[Index, Index]]

    def phase(self) -> Phase:
        rows = [
            (sum(1 << target for target in set(each.targets)), each.bytes, each.address, each.source)
            for each in self.transfers
        ]
        return Phase(np.array(rows, TRANSFER), np.array(self.dependencies, np.int32).reshape(-1, 2))


class Recording(Struct, kw_only=True):
    version: int = VERSION
    description: str
    skipped_ns: tuple[Count, Count] | None  # the middle of a long run
    workers: list[Worker]
    phases: list[CapturedPhase]


class RecordingEngine(Engine):
    def _amend(self, memory: MemoryPlan) -> MemoryPlan:
        self._memory = memory.replan(structs.replace(memory.run, recorded=True))
        return self._memory

    def recording(self) -> Recording:
        """Call it with no request in flight."""
        segments = dict(self._supervisor.processes.exchanges)
        if not segments:
            raise StrataError(str(self._supervisor.failure))
        stages = [
            _Stage(stage, segments[f"{EXCHANGE}-{stage.exchange.primary}"]) for stage in self._memory.stages
        ]
        origin = min((int(stage.steps["start_ns"].min()) for stage in stages if len(stage.steps)), default=0)
        gaps = [gap for stage in stages if (gap := stage.gap())]
        skipped = (min(gaps)[0] - origin, max(end for _, end in gaps) - origin) if gaps else None
        workers: dict[str, Worker] = {}
        for stage in stages:
            for name, partner, raw in stage.lanes:
                worker = workers.setdefault(name, Worker(name, partner, []))
                spans = (_span(row, origin, stage.first_layer) for row in raw.tolist())
                worker.spans += (
                    each for each in spans if not skipped or not skipped[0] <= each.start_ns < skipped[1]
                )
        for worker in workers.values():
            worker.spans.sort(key=lambda span: span.start_ns)
        return Recording(
            description=self.health().description,
            skipped_ns=skipped,
            workers=[worker for worker in workers.values() if worker.spans],
            phases=[phase for stage in stages for phase in stage.phases],
        )


class _Stage:
    """What one exchange has recorded, all on the host's clock."""

    def __init__(self, stage: MemoryPlan, memory: Bytes) -> None:
        exchange = Exchange(stage.exchange, memory, spin=False, patience_s=0)
        own, helpers = exchange.layout.primary, exchange.layout.helpers
        found = [lanes.read_lane(exchange.recording, lane) for lane in range(abi.HELPER_LANE + len(helpers))]
        spans = [each for each, _ in found]
        if stage.run.device and stage.run.device.is_gpu:
            spans[abi.PRIMARY_LANE] = _on_host_clock(spans[abi.PRIMARY_LANE], spans[abi.PLANNER_LANE])
        partners = [HOST] * abi.HELPER_LANE
        partners += (own if exchange.helper_queue(helper)[DIRECT] else HOST for helper in range(len(helpers)))
        self.first_layer = stage.layers.start
        self.steps = spans[abi.STEP_LANE]
        self.lanes = list(zip((own, own, PLANNER, CPU_EXPERTS, *helpers), partners, spans, strict=True))
        self.phases = [
            _captured(header, phase, [HOST, own, *helpers], self.first_layer)
            for header, phase in lanes.read_phases(exchange.recording)
        ]
        self._lost = [lost for _, lost in found if lost]

    def gap(self) -> tuple[int, int] | None:
        """The start and end of the steps whose recording is incomplete, if there are any."""
        if not self._lost:
            return None
        before = self.steps[self.steps["step"] < min(lost.start for lost in self._lost)]
        after = self.steps[self.steps["step"] >= max(lost.stop for lost in self._lost)]
        start = before["end_ns"].max(initial=self.steps["start_ns"].min())
        return int(start), int(after["start_ns"].min(initial=self.steps["end_ns"].max()))


def _on_host_clock(spans: NDArray[Any], plans: NDArray[Any]) -> NDArray[Any]:
    """Shifts the device's spans to the host's clock, one step at a time, since the clocks drift.

    The planner starts just after the device sends a layer's rows. A step's shortest delay is taken as 0.
    """
    seen = {(step, layer): start for step, layer, start in plans[["step", "layer", "start_ns"]].tolist()}
    posts = spans[spans["activity"] == lanes.ACTIVITIES.index("rows out")]
    offsets: dict[int, int] = {}
    for step, layer, end in posts[["step", "layer", "end_ns"]].tolist():
        if (start := seen.get((step, layer))) is not None:
            offsets[step] = min(offsets.get(step, start - end), start - end)
    spans = spans[np.isin(spans["step"], list(offsets))]
    shifts = np.array([offsets[step] for step in spans["step"].tolist()], np.int64)
    for name in ("ready_ns", "start_ns", "end_ns"):
        spans[name] += shifts * (spans[name] != 0)
    return spans


def _span(row: tuple[int, ...], origin: int, first_layer: int) -> Span:
    activity, layer, step, ready, start, end, amount = row
    name: Any = lanes.ACTIVITIES[activity]
    late = max(start - ready, 0) if ready else 0
    return Span(name, step, first_layer + layer, max(start - origin, 0), max(end - start, 0), late, amount)


def _captured(header: dict[str, int], phase: Phase, endpoints: list[str], first_layer: int) -> CapturedPhase:
    return CapturedPhase(
        endpoints=endpoints,
        step=header["step"],
        layer=first_layer + header["layer"],
        rows=header["rows"],
        schedule_ns=header["schedule_ns"],
        horizon_ns=header["horizon_ns"],
        fingerprint=f"{header['fingerprint']:016x}",
        transfers=[
            Transfer(
                source, [bit for bit in range(targets.bit_length()) if targets >> bit & 1], address, size
            )
            for targets, size, address, source in phase.transfers.tolist()
        ],
        dependencies=[(before, after) for before, after in phase.dependencies.tolist()],
    )
