"""`strata doctor` and `strata init`, with a mock driver and a local hub."""

import re
import shutil
import tomllib

import mock_driver
import pytest
from local_hub import REPOSITORY, downloads, serving
from msgspec.structs import replace
from tiny_models import rewrite
from typer.testing import CliRunner

from strata.pipeline import Config
from strata.pipeline.launch import devices, gpus, machine, speeds
from strata.tools import doctor
from strata.tools.cli import build_app

GIB = 1 << 30
HOST = replace(machine.probe(), available_bytes=GIB, wsl=False)


@pytest.fixture
def strata(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speeds, "_RAM_BYTES", 1 << 22)
    monkeypatch.setattr(speeds, "_DISK_BYTES", 1 << 22)
    monkeypatch.setattr(doctor.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def strata(*arguments, host=HOST):
        monkeypatch.setattr(machine, "probe", lambda: host)
        done = CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False)
        return done.exit_code, done.output

    return strata


@pytest.fixture
def driver(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(gpus, "find_spec", lambda name: True)
    monkeypatch.setattr(gpus, "cupy_cuda_major", lambda: 13)
    monkeypatch.setattr(doctor, "_CUPY_TEST", "print('13.0')")
    return lambda **settings: mock_driver.install(monkeypatch, tmp_path_factory, **{"gpus": 1} | settings)


@pytest.fixture
def hub(tiny_gguf, tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    shutil.copy(tiny_gguf("qwen4exp", "Q8_0"), folder / "m-Q8_0.gguf")
    rewrite(folder / "m-Q8_0.gguf", folder / "m-F16.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    with serving(folder, tmp_path, monkeypatch) as server:
        yield server


def test_a_healthy_machine_has_a_line_for_each_check(strata, driver):
    driver()
    status, output = strata("doctor")
    subjects = [line[8:16].strip() for line in output.splitlines()]
    assert (status, subjects) == (0, ["CPU", "RAM", "Driver", "GPU 0", "Link", "Pinning", "CuPy", "Disk"])
    assert len(re.findall(r"\d GB/s", output)) == 3


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"status": 100}, 0, "note +Driver +no NVIDIA GPU.*in Windows"),
        ({"status": 803}, 1, "problem Driver .*MISMATCH.*reboot"),
        ({"cuda": 12080}, 1, "problem GPU 0 .*cuda12 extra"),
        ({"pin_mib": 256}, 0, r"note +Pinning only 256.0 MiB.*\.wslconfig"),
        ({"pin_mib": 0}, 1, "problem Pinning only 0 B"),
    ],
)
def test_each_problem_comes_with_its_remedy(strata, driver, settings, status, words):
    driver(**settings)
    found, output = strata("doctor", host=replace(HOST, wsl=True))
    assert found == status and re.search(words, output), output


def test_a_cupy_that_cannot_load_is_a_problem(strata, driver, monkeypatch):
    driver()
    monkeypatch.setattr(doctor, "_CUPY_TEST", "raise ImportError('libnvrtc.so.13')")
    assert "problem CuPy    ImportError: libnvrtc.so.13; reinstall" in strata("doctor")[1]


def test_each_file_is_judged_without_a_download(strata, driver, hub):
    driver()
    status, output = strata("doctor", REPOSITORY)
    assert re.search(
        r"m-Q8_0.gguf fits: about \d+ tokens/s.* 100% of the experts in VRAM.* to download", output
    )
    assert re.search("m-F16.gguf cannot run: .*unheard-of", output)
    assert (status, downloads(hub)) == (0, [])
    status, output = strata(
        "doctor", f"{REPOSITORY}:Q8_0", host=replace(HOST, available_bytes=1 << 24, wsl=True)
    )
    assert status == 1 and re.search(r"does not fit: the run needs .* of RAM .*16.0 MiB.*\.wslconfig", output)


def test_init_says_that_a_model_fits_only_if_it_can_run(strata, driver, hub, checkpoint):
    driver(status=100)
    sources = (f"{REPOSITORY}:Q8_0", checkpoint("qwen4exp"), f"{REPOSITORY}:F16", REPOSITORY, "tests/absent")
    outputs = [strata("init", source, "--force")[1] for source in sources]
    assert ["chat with" in output for output in outputs] == [True, True, False, True, False]
    assert " fits" not in outputs[2] and "F16" not in outputs[3] and "cannot tell" in outputs[4]
    assert downloads(hub) == []


def test_init_writes_the_roles_and_no_sampling(strata, driver, tiny_gguf, tmp_path):
    driver(gpus=2)
    strata("init", tiny_gguf("qwen3moe"))
    assert devices.choose_device(Config.load(tmp_path / "strata.toml")) == devices.choose_device(Config())
    assert "sampling" not in tomllib.loads((tmp_path / "strata.toml").read_text())


@pytest.mark.gpu
def test_a_real_card_passes(strata, tiny_gguf):
    status, output = strata("doctor", tiny_gguf("qwen3moe"))
    assert status == 0 and re.search("ok +CuPy +works", output) and "experts in VRAM" in output, output
