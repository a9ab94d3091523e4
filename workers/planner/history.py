"""What a run hands on to the next run of the same model: the experts' uses and the tiers' measured costs.

It only steers placement, so it never changes an answer. A file that is missing or damaged is passed over.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels.offload.planner import Planner
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import StrataError
from strata.shm.folders import cache_folder
from strata.workers.memory_plan import MemoryPlan
from strata.workers.planner.placement import MTP_USE
from strata.workers.planner.profile import read_profile, write_profile

_POSITIONS = 50_000  # the history counts as so many tokens at most, so it follows a change of work
_COSTS = ("link_ns_per_byte", "cpu_ns_per_byte", "cpu_warm_ns_per_byte", "cpu_row_ns_per_byte")
# A stored cost moves back towards the default by this share of their ratio's logarithm. Otherwise a tier that
# was slow once would get no work, and so would never be measured again.
_FORGETTING = 0.1
_Costs = list[dict[str, Annotated[float, msgspec.Meta(gt=1e-5, lt=1e3)]]]  # by stage


def history_folder(file: GgufFile) -> Path:
    """It is named by the model's header, so it stays valid when the file moves."""
    tensors = [(name, tensor.shape, tensor.type_name) for name, tensor in file.tensors.items()]
    return cache_folder() / "history" / _digest(str(file.metadata.get("general.name")), tensors)


def earlier_uses(memory: MemoryPlan) -> NDArray[np.float64]:
    """By key: from `planner.profile` if that is set, else from the history."""
    run, layout, trunk = memory.run, memory.program.experts, memory.trunk_experts
    uses = read_profile(run.profile, trunk) if run.profile else None
    if run.history and not run.profile:
        with contextlib.suppress(StrataError):
            uses = read_profile(f"{run.history}/profile.json", trunk)
        if uses is not None:
            uses *= min(1, _POSITIONS * trunk.layers * trunk.top_k / max(uses.sum(), 1))
    if uses is None:
        return np.zeros(layout.layers * layout.experts)
    # No profile has an MTP layer. Were its experts taken to be alike, the cache would hold all or none.
    usual_layer = np.sort(uses.reshape(trunk.layers, -1)).mean(axis=0)
    return np.concatenate([uses, np.tile(MTP_USE * usual_layer, layout.layers - trunk.layers)])


def restore_costs(memory: MemoryPlan, planners: Sequence[Planner]) -> None:
    try:
        stored = (
            msgspec.json.decode(_costs_path(memory).read_bytes(), type=_Costs) if memory.run.history else []
        )
    except (OSError, msgspec.DecodeError):
        return
    for planner, costs in zip(planners, stored, strict=False):
        for name in costs.keys() & _COSTS:
            default = getattr(planner.policy, name)
            setattr(planner.policy, name, costs[name] * (default / costs[name]) ** _FORGETTING)


def save(memory: MemoryPlan, planners: Sequence[Planner]) -> None:
    """At an orderly exit. The files are read again, as another engine may have added to them."""
    run, trunk = memory.run, memory.trunk_experts
    uses = earlier_uses(memory) + np.concatenate([planner.uses for planner in planners])
    if run.profile:
        write_profile(run.profile, trunk, uses)
    if run.history:
        with contextlib.suppress(OSError, StrataError):  # the cache may be only readable
            Path(run.history).mkdir(parents=True, exist_ok=True)
            if not run.profile:
                write_profile(f"{run.history}/profile.json", trunk, uses)
            if run.device:
                costs = [{name: getattr(planner.policy, name) for name in _COSTS} for planner in planners]
                _costs_path(memory).write_bytes(msgspec.json.encode(costs))


def _costs_path(memory: MemoryPlan) -> Path:
    """Costs hold only for the devices and threads that they were measured with."""
    run = memory.run
    devices = [(device.name, device.backend, device.index, device.total_bytes) for device in run.devices]
    return Path(f"{run.history}/costs-{_digest(devices, run.threads, run.isa, run.pinned_bytes)}.json")


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(parts))
