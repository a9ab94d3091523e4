import msgspec
import pytest

from strata.pipeline import Config, InputError
from strata.pipeline.launch import devices, resolve
from strata.pipeline.launch.machine import Gpu, Machine, find_gpus, probe
from strata.tools.init import write_config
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
    assert all(gpu.free_bytes <= gpu.total_bytes for gpu in find_gpus())


@pytest.mark.parametrize(
    ("quota", "device", "threads", "expected"),
    [
        (None, None, "auto", (16, True)),
        (None, DeviceSpec(backend="cuda"), "auto", (14, True)),
        (None, DeviceSpec(backend="cpu", threads=4), "auto", (11, True)),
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


@pytest.fixture
def choose(monkeypatch):
    small = Gpu(index=0, name="Small", capability=86, cuda_major=12, free_bytes=GIB, total_bytes=80 * GIB)
    roomy = msgspec.structs.replace(small, index=1, name="Roomy", free_bytes=8 * GIB)
    old = msgspec.structs.replace(small, index=2, name="Old", capability=61, free_bytes=24 * GIB)

    def choose(overrides, gpus=(small, roomy, old), cupy=True):
        monkeypatch.setattr(resolve, "find_gpus", lambda: list(gpus))
        monkeypatch.setattr(devices, "find_spec", lambda name: cupy or None)
        return resolve.choose_device(Config.load(overrides=overrides))

    return choose


def test_the_usable_gpu_with_most_free_memory_is_taken(choose):
    assert choose({}) == DeviceSpec(backend="cuda", index=1, free_bytes=8 * GIB)
    assert choose({"device.0.index": 0}).index == 0
    assert choose({"device": []}) is None
    assert choose({}, gpus=[]) is None


def card(index, free_gib, peers=(), capability=89):
    sizes = {"free_bytes": free_gib * GIB, "total_bytes": 24 * GIB}
    return Gpu(index=index, name="Card", capability=capability, cuda_major=13, peers=peers, **sizes)


CARDS = [card(0, 8), card(1, 24, peers=(2,)), card(2, 12, peers=(1,)), card(3, 1), card(4, 24, capability=61)]


def test_further_gpus_are_peers_or_helpers_unless_they_are_full_or_old(choose):
    assert [(each.name, each.index) for each in choose({}, CARDS).team] == [
        ("primary", 1),
        ("peer1", 2),
        ("helper2", 0),
    ]


def test_init_writes_those_roles(choose, monkeypatch, tmp_path):
    chosen = choose({}, CARDS)
    monkeypatch.setattr("strata.pipeline.launch.machine.find_gpus", lambda: CARDS)
    write_config(tmp_path / "strata.toml", "a/b", force=False)
    assert resolve.choose_device(Config.load(tmp_path / "strata.toml")) == chosen


def test_listed_devices_take_the_gpus_that_are_left_and_share_one_only_with_sizes(choose):
    listed = [{"role": "stage"}, {"role": "helper", "index": 1}, {}]
    primary = choose({"device": listed}, CARDS)
    assert [(each.name, each.index) for each in primary.team] == [
        ("primary", 0),
        ("stage0", 2),
        ("helper1", 1),
    ]
    with pytest.raises(InputError, match=r"no GPU is left for device\.2"):
        choose({"device": listed}, CARDS[:2])
    with pytest.raises(
        InputError, match=r"device\.1 shares GPU 1 with another, so its expert_cache needs a size"
    ):
        choose({"device": listed, "device.2.index": 1}, CARDS)


def test_a_gpu_without_cupy_is_mentioned_once(choose, capsys):
    assert choose({}, cupy=False) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert "Roomy" in line and "cuda12" in line


@pytest.mark.parametrize(
    ("index", "situation", "message"),
    [(0, {"gpus": []}, "no GPU"), (0, {"cupy": False}, "CuPy"), (2, {}, "sm_61"), (3, {}, "0 to 2")],
)
def test_a_listed_gpu_is_never_replaced_by_the_cpu(choose, index, situation, message):
    with pytest.raises(InputError, match=message):
        choose({"device.0.index": index}, **situation)
