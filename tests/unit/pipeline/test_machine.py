import pytest

from strata.pipeline import Config
from strata.pipeline.launch import resolve
from strata.pipeline.launch.machine import Machine, probe
from strata.workers.specs import DeviceSpec

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
# A container without a cgroup namespace sees its own group mounted as the root.
V1 = {
    "proc/self/cgroup": "5:cpuset:/\n4:memory:/docker/box\n3:cpu,cpuacct:/docker/box\n",
    "proc/self/mountinfo": (
        "31 23 0:27 /docker/box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "32 23 0:28 /docker/box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    ),
}


@pytest.fixture
def host(tmp_path):
    """A host of 16 cores with two threads each and 64 GiB available, plus the given files."""

    def make(files, cpus=range(32)):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = files | {siblings.format(cpu): f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)}
        for name, text in (files | {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {64 << 20} kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return probe(tmp_path, set(cpus))

    return make


def test_without_limits_the_physical_cores_count(host):
    machine = host(
        V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000", "sys/fs/cgroup/pod/memory.max": "max"}
    )
    assert (machine.usable_cores, machine.quota, machine.available_bytes) == (16, None, 64 * GIB)


def test_affinity_counts_each_core_once(host):
    assert host({}, cpus=[0, 16, 1]).usable_cores == 2


def test_an_ancestors_limits_bind_in_v2(host):
    files = {
        "sys/fs/cgroup/pod/box/cpu.max": "800000 100000",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/memory.max": str(8 * GIB),
        "sys/fs/cgroup/pod/memory.current": str(7 * GIB),
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {3 * GIB}\nactive_file {GIB}",
    }
    machine = host(V2 | files)
    assert (machine.usable_cores, machine.available_bytes) == (2, 5 * GIB)


@pytest.mark.parametrize(("quota", "cores"), [(200000, 2), (50000, 1), (-1, 16)])
def test_limits_in_v1(host, quota, cores):
    files = {
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": str(quota),
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(4 * GIB),
        "sys/fs/cgroup/memory/memory.usage_in_bytes": str(3 * GIB),
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    }
    machine = host(V1 | files)
    assert (machine.usable_cores, machine.available_bytes) == (cores, 2 * GIB)


def test_this_machine_can_be_probed():
    machine = probe()
    assert 1 <= machine.usable_cores <= machine.affinity
    assert machine.available_bytes > 0


@pytest.mark.parametrize(
    ("quota", "device", "threads", "expected"),
    [
        (None, None, "auto", (16, True)),
        (None, DeviceSpec(backend="cuda"), "auto", (16, True)),  # the pollers take SMT siblings
        (16.0, DeviceSpec(backend="cuda"), "auto", (14, True)),
        (None, DeviceSpec(backend="cpu", threads=4), "auto", (12, True)),
        (None, None, 33, (33, False)),
        (2.0, None, "auto", (2, True)),
        (2.0, None, 4, (4, False)),
        (2.0, DeviceSpec(backend="cuda"), "auto", (1, False)),
    ],
)
def test_threads_leave_room_for_the_other_workers(quota, device, threads, expected):
    machine = Machine(cpu="x", physical_cores=16, affinity=32, quota=quota, available_bytes=GIB)
    config = Config.load(overrides={"cpu.threads": threads})
    assert resolve.choose_threads(config, device, machine) == expected


@pytest.mark.parametrize(("cores", "cpus", "guests"), [(6, 6, 2), (6, 7, 1), (6, 12, 0), (1, 1, 0)])
def test_the_workers_that_poll_compute_too_on_cores_of_their_own(cores, cpus, guests):
    machine = Machine(cpu="x", physical_cores=cores, affinity=cpus, quota=None, available_bytes=GIB)
    threads, _ = resolve.choose_threads(Config.load(), card := DeviceSpec(backend="cuda"), machine)
    assert resolve.count_guests(card, machine, threads) == guests and threads + guests == cores
