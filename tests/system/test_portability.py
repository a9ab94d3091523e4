"""The kernels are chosen at run time, and the portable ones build for Arm."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ON_OLDER_CPU = """
import numpy as np
from backends import run
from strata.kernels import native
from strata.shm.errors import InputError
from expert_cases import case, expert_backend

shape, weights, rows, expected = case("Q4_0")
backend, x = expert_backend("auto", shape, weights, rows[:3], np.zeros(3, int))
run(backend, 3)
assert backend.read(backend.address_of(x), expected[:3].nbytes).tobytes() == expected[:3].tobytes()
print(backend.description)
try:
    native.choose_isa("avx512")
except InputError as error:
    print(error)
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("processor", "isa"), [("Haswell", "avx2"), ("SandyBridge", "portable")])
def test_a_build_from_a_newer_processor_runs_on_an_older_one(processor, isa):
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", ON_OLDER_CPU]
    paths = {"PYTHONPATH": f"{ROOT}/tests/support"}
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"CPU ({isa}," in done.stdout
    assert f'cpu.isa is "avx512", but this processor runs only {isa}' in done.stdout


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
@pytest.mark.slow
def test_the_native_code_builds_for_arm(tmp_path):
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    compiler = [
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_CXX_FLAGS=-Og",
    ]  # optimising takes long
    for command in (["-S", ROOT, "-B", tmp_path, *target, *compiler], ["--build", tmp_path, "-j2"]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("*.so")) == [
        "libstrata_host.so",
        "libstrata_portable.so",
    ]
