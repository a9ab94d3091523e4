"""Finding GPUs through a mock driver, and giving them their roles."""

import mock_driver
import pytest

from strata.pipeline import Config, InputError
from strata.pipeline.launch import devices, gpus
from strata.pipeline.launch.gpus import Gpu

MIB, GIB = 1 << 20, 1 << 30


def device_of(overrides):
    return devices.choose_device(Config.load(overrides=overrides))


def roles(primary):
    return [(each.role, each.index) for each in primary.team]


@pytest.fixture
def cupy(monkeypatch):
    def install(major):
        monkeypatch.setattr(gpus, "find_spec", lambda name: major)
        monkeypatch.setattr(gpus, "cupy_cuda_major", lambda: major)

    install(12)
    return install


@pytest.fixture
def driver(monkeypatch, tmp_path_factory, cupy):
    return lambda **settings: mock_driver.install(monkeypatch, tmp_path_factory, **settings)


@pytest.mark.parametrize(
    ("status", "words"),
    [(803, "SYSTEM_DRIVER_MISMATCH.*reboot"), (999, "UNKNOWN.*nvidia_uvm"), (7, r"\(7\).*nvidia-smi")],
)
def test_a_broken_driver_is_named_with_its_remedy(driver, capsys, status, words):
    driver(status=status)
    with pytest.raises(InputError, match=words) as refusal:
        device_of({"device.0.backend": "cuda"})
    assert device_of({}) is None
    assert str(refusal.value).partition("; to use")[0] + "; using the CPU alone" in capsys.readouterr().err


def test_a_driver_without_a_card_is_no_problem(driver, capsys):
    driver(status=100)
    assert (device_of({}), capsys.readouterr().err) == (None, "")


def test_cupy_must_not_be_newer_than_the_driver(driver, cupy):
    driver(cuda=12080, gpus=1)
    assert roles(device_of({})) == [("primary", 0)]
    cupy(13)
    with pytest.raises(InputError, match=r"built for CUDA 13, but the driver runs CUDA 12.*cuda12 extra"):
        device_of({"device.0.index": 0})


def test_a_peer_must_pass_a_round_trip(driver, capsys):
    listed = {"device": [{}, {"role": "peer"}]}
    driver()
    assert roles(device_of({})) == roles(device_of(listed)) == [("primary", 0), ("peer", 1)]
    driver(corrupt=1)
    assert roles(device_of({})) == roles(device_of(listed)) == [("primary", 0), ("helper", 1)]
    assert "no working peer access" in capsys.readouterr().err


def test_a_monitor_or_wsl_means_a_desktop(driver, tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    driver()
    write("sys/bus/pci/devices/0000:0a:00.0/drm/card0/card0-DP-1/status", "disconnected")
    write("sys/bus/pci/devices/0000:0b:00.0/drm/card1/card1-DP-2/status", "connected")
    write("sys/bus/pci/devices/0000:0b:00.0/current_link_width", "4")
    found = gpus.find_gpus(tmp_path)
    assert [(gpu.has_desktop, gpu.lanes) for gpu in found] == [(False, None), (True, 4)]
    assert found[0].bandwidth == pytest.approx(360e9, rel=0.01)
    write("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2")
    assert gpus.find_gpus(tmp_path)[0].has_desktop


def test_pinning_stops_at_the_quota(driver):
    driver(pin_mib=600)
    links = [gpus.measure_link(0, most) for most in (256 * MIB, GIB)]
    assert [(link.pinned_bytes, link.pin_refused) for link in links] == [
        (256 * MIB, False),
        (512 * MIB, True),
    ]


@pytest.mark.gpu
def test_a_real_card_is_described_and_measured():
    gpu = gpus.find_gpus()[0]
    assert gpus.problem_with(gpu) is None
    assert 0 < gpu.free_bytes <= gpu.total_bytes
    assert 1e11 < gpu.bandwidth < 2e13
    link = gpus.measure_link(gpu.index, 256 * MIB)
    assert link.pinned_bytes == 256 * MIB and link.speed > 0


def card(index, free_gib, **fields):
    fields = {"capability": 89, "total_bytes": 24 * GIB} | fields
    return Gpu(index=index, name=f"Card {index}", cuda_major=13, free_bytes=free_gib * GIB, **fields)


CARDS = [card(0, 8), card(1, 24, peers=(2,)), card(2, 12, peers=(1,)), card(3, 1), card(4, 24, capability=61)]


@pytest.fixture
def choose(monkeypatch, cupy):
    def choose(overrides, cards=CARDS):
        monkeypatch.setattr(devices, "find_gpus", lambda: cards)
        return device_of(overrides)

    return choose


def test_the_usable_gpu_with_most_free_memory_leads_and_useful_ones_help(choose):
    assert roles(choose({})) == [("primary", 1), ("peer", 2), ("helper", 0)]
    assert roles(choose({"device.0.index": 0})) == [("primary", 0)]
    assert choose({"device": []}) is choose({}, []) is None
    assert roles(choose({}, [card(0, 24), card(1, 12, lanes=4), card(2, 2.5, has_desktop=True)])) == [
        ("primary", 0)
    ]


def test_a_desktop_is_left_a_gibibyte_unless_the_config_says_otherwise(choose):
    desktop = [card(0, 20, has_desktop=True)]
    assert choose({}, desktop).reserve_bytes == GIB
    assert choose({}).reserve_bytes == 128 * MIB
    asked = [choose({"device.0.reserve": size}, desktop).reserve_bytes for size in ("2GiB", "25%", 0)]
    assert asked == [2 * GIB, 6 * GIB, 0]


def test_listed_devices_take_the_gpus_that_are_left_and_share_one_only_with_sizes(choose):
    listed = [{"role": "stage"}, {"role": "helper", "index": 1}, {}]
    # Stages are ordered by their cards' size and index, whatever is free on them.
    assert roles(choose({"device": listed})) == [("primary", 2), ("stage", 0), ("helper", 1)]
    with pytest.raises(InputError, match=r"no GPU is left for device\.2"):
        choose({"device": listed}, CARDS[:2])
    with pytest.raises(InputError, match=r"device\.1 shares GPU 1 with another, so its expert_cache needs"):
        choose({"device": listed, "device.2.index": 1})


def test_a_gpu_without_cupy_is_mentioned_once(choose, cupy, capsys):
    cupy(None)
    assert choose({}) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert "Card 1" in line and "cuda13" in line


@pytest.mark.parametrize(
    ("index", "cards", "message"), [(0, [], "no GPU"), (4, CARDS, "sm_61"), (5, CARDS, "0 to 4")]
)
def test_a_listed_gpu_is_never_replaced_by_the_cpu(choose, index, cards, message):
    with pytest.raises(InputError, match=message):
        choose({"device.0.index": index}, cards)
