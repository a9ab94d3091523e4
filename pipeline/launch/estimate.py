"""Estimates the decode speed of a planned run, before the model is downloaded.

A token's time is the sum of three parts: the GPU's launches and reads, the missed experts that come
from RAM, and those that come from disk. The constants are fitted to `strata bench` on stand-ins.
"""

import math

from strata.kernels.graph.program import Pass
from strata.pipeline.launch.speeds import Speeds
from strata.workers.memory_plan import MemoryPlan, vram
from strata.workers.memory_plan.layer_split import describe_layers, read_bytes

_SKEW = 0.28  # a cache for a share s of the experts serves s ** _SKEW of the lookups: 68% for a quarter
_OP_S = 4e-6  # the GPU's fixed cost of one op
_EFFICIENCY = 0.75  # the share of a memory's or a disk's bandwidth that decode reaches
_IQ_BYTES_PER_THREAD_S = 3e9  # unpacking the IQ types limits a core before the memory does
_USUAL_DISK_BYTES_PER_S = 2e9


def decode_speed(memory: MemoryPlan, speeds: Speeds) -> float:
    """In tokens a second, for one request with a short context and no drafts."""
    run, experts = memory.run, memory.trunk_experts
    trunk = read_bytes(describe_layers(memory.program))
    routed = experts.total_bytes * experts.top_k / experts.experts
    in_vram = cached_share(memory)
    in_ram = 1.0 if run.expert_ram_bytes is None else run.expert_ram_bytes / experts.total_bytes
    from_disk = routed * _miss_rate(in_vram + in_ram)
    seconds = from_disk / (_EFFICIENCY * (speeds.disk or _USUAL_DISK_BYTES_PER_S))
    cpu = speeds.ram if speeds.ram_is_saturated else speeds.ram * min(run.threads / speeds.cores, 1)
    if _is_mostly_iq(memory):
        cpu = min(cpu, run.threads * _IQ_BYTES_PER_THREAD_S)
    if not (run.device and run.device.is_gpu):
        return 1 / (seconds + (trunk / speeds.ram + routed / cpu) / _EFFICIENCY)
    missed = routed * _miss_rate(in_vram)
    together = min(cpu + speeds.link, speeds.ram) if speeds.ram_is_saturated else cpu + speeds.link
    seconds += len(memory.program.passes[Pass.STEP]) * _OP_S + missed / together
    return 1 / (seconds + (trunk + routed - missed) / (_EFFICIENCY * vram.bandwidth(run.device)))


def cached_share(memory: MemoryPlan) -> float:
    """Of the experts' bytes, what the GPUs would hold with the memory that is free now."""
    return min(vram.expected_cache_bytes(memory) / memory.program.experts.total_bytes, 1)


def _miss_rate(cached_share: float) -> float:
    return 1 - math.pow(min(cached_share, 1), _SKEW)


def _is_mostly_iq(memory: MemoryPlan) -> bool:
    tensors = [tensor for name, tensor in memory.weights.file.tensors.items() if "_exps." in name]
    slow = [tensor for tensor in tensors if tensor.type_name.startswith(("IQ1", "IQ2", "IQ3"))]
    return 2 * sum(tensor.nbytes for tensor in slow) > sum(tensor.nbytes for tensor in tensors)
