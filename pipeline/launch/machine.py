"""What this process may use: cores, memory and GPUs, within its container's limits."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from strata.pipeline.launch import gpu_probe
from strata.shm.errors import StrataError

_GPU_PROBE_TIMEOUT_S = 60


class Machine(Struct, frozen=True, kw_only=True):
    cpu: str
    physical_cores: int  # among the CPUs of the affinity mask
    affinity: int
    quota: float | None  # in CPUs
    available_bytes: int

    @property
    def running_threads(self) -> int:
        """How many threads can run at once without being paused."""
        return self.affinity if self.quota is None else max(1, min(self.affinity, int(self.quota)))

    @property
    def usable_cores(self) -> int:
        return min(self.physical_cores, self.running_threads)


class Gpu(Struct, frozen=True, kw_only=True):
    index: int
    name: str
    capability: int  # 75 for sm_75
    cuda_major: int  # the newest CUDA that the driver runs
    free_bytes: int
    total_bytes: int
    peers: tuple[int, ...] = ()  # the GPUs whose memory it can reach


def probe(root: Path = Path("/"), cpus: set[int] | None = None) -> Machine:
    """Reads /proc and /sys under `root`. `cpus` defaults to this process's affinity."""
    cpus = cpus or os.sched_getaffinity(0)
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus}
    name = re.search(r"^model name\s*: (.*)", _read(root / "proc/cpuinfo"), re.MULTILINE)
    host_bytes = _field(_read(root / "proc/meminfo"), "MemAvailable:") * 1024
    return Machine(
        cpu=name[1] if name else platform.machine(),
        physical_cores=len(cores),
        affinity=len(cpus),
        quota=min(_quotas(root), default=None),
        available_bytes=min([host_bytes, *_memory_headrooms(root)]),
    )


def find_gpus() -> list[Gpu]:
    return msgspec.json.decode(_ask_driver("list its devices"), type=list[Gpu])


def measure_gpu(index: int) -> float:
    """The speed of its memory, in bytes a second."""
    return float(_ask_driver(f"time a copy on GPU {index}", str(index)))


def _ask_driver(task: str, *arguments: str) -> bytes:
    command = [sys.executable, "-I", "-S", gpu_probe.__file__, *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=_GPU_PROBE_TIMEOUT_S).stdout
    except subprocess.SubprocessError as error:
        raise StrataError(
            f"the CUDA driver did not {task} ({type(error).__name__}); "
            "check nvidia-smi, or use the CPU alone with --set device=[]"
        ) from error


def _quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():  # "max" and "-1" mean none
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or "0"
        if limit.isdigit():
            stat = _read(group / "memory.stat")
            # The kernel gives up cached files before it kills. Version 1 sums a subtree under "total_".
            cached = sum(
                _field(stat, f"total_{name}") or _field(stat, name)
                for name in ("inactive_file", "active_file")
            )
            yield max(0, int(limit) - max(0, int(used) - cached))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits bind it too."""
    memberships = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    for mount in _read(root / "proc/self/mountinfo").splitlines():
        fields = mount.split()
        mounted_group, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options.split(",")):
            continue
        wanted = "" if kind == "cgroup2" else controller
        for _, controllers, path in memberships:
            if wanted in controllers.split(","):
                group = Path(path)
                inside = group.relative_to(mounted_group) if group.is_relative_to(mounted_group) else Path()
                yield from (root / mount_point.lstrip("/") / level for level in (inside, *inside.parents))


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
