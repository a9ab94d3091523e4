"""What this process may use: cores and memory, within its container's limits."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from strata.shm.wsl import is_wsl


class Machine(Struct, frozen=True, kw_only=True):
    cpu: str
    physical_cores: int  # among the CPUs of the affinity mask
    affinity: int
    quota: float | None  # in CPUs
    available_bytes: int
    wsl: bool = False

    @property
    def running_threads(self) -> int:
        """How many threads can run at once without being paused."""
        return self.affinity if self.quota is None else max(1, min(self.affinity, int(self.quota)))

    @property
    def usable_cores(self) -> int:
        return min(self.physical_cores, self.running_threads)


def probe(root: Path = Path("/"), cpus: set[int] | None = None) -> Machine:
    """Reads /proc and /sys under `root`. `cpus` defaults to this process's affinity."""
    cpus = cpus or os.sched_getaffinity(0)
    topology = root / "sys/devices/system/cpu"
    cores = {read_text(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus}
    name = re.search(r"^model name\s*: (.*)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    host_bytes = _field(read_text(root / "proc/meminfo"), "MemAvailable:") * 1024
    return Machine(
        cpu=name[1] if name else platform.machine(),
        physical_cores=len(cores),
        affinity=len(cpus),
        quota=min(_quotas(root), default=None),
        available_bytes=min([host_bytes, *_memory_headrooms(root)]),
        wsl=is_wsl(root),
    )


def _quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = [read_text(group / "cpu.cfs_quota_us"), read_text(group / "cpu.cfs_period_us")]
        quota, period = read_text(group / "cpu.max").split() or version_1
        if quota.isdigit():  # "max" and "-1" mean none
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes") or "0"
        if limit.isdigit():
            stat = read_text(group / "memory.stat")
            # The kernel gives up cached files before it kills. Version 1 sums a subtree under "total_".
            cached = sum(
                _field(stat, f"total_{name}") or _field(stat, name)
                for name in ("inactive_file", "active_file")
            )
            yield max(0, int(limit) - max(0, int(used) - cached))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits bind it too."""
    memberships = [line.split(":", 2) for line in read_text(root / "proc/self/cgroup").splitlines()]
    for mount in read_text(root / "proc/self/mountinfo").splitlines():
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


def read_text(path: Path) -> str:
    """Of a file in /proc or /sys. Empty if this kernel does not have it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
