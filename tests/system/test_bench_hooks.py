"""The small card's patches still fit the CUDA modules. The GPU tests of the table run them for real."""

import subprocess
import sys

import pytest

from strata.tools.bench import hooks

ON_A_MOCK_HOPPER = """
from unittest import mock

from strata.kernels.cuda import compiler, gpu, queue
from strata.kernels.cuda.modules import module

properties = {"name": b"H", "multiProcessorCount": 132, "major": 9, "minor": 0}
gpu.runtime = mock.Mock(getDeviceProperties=lambda index: properties, driverGetVersion=lambda: 13000)
genuine = compiler.compile_module(module("helper"), 75)
card = gpu.Gpu(0)
assert (card.name, card.architecture, card.overlaps) == ("H as sm_75", 75, False)
assert compiler.compile_module(module("helper"), 75) != genuine

queue.runtime, queue.driver = mock.Mock(), mock.Mock(funcGetAttribute=lambda attribute, function: 1024)
stream = queue.Queue(mock.Mock(), overlaps=False)
stream.launch(module("helper"), "fits", 1, 32, shared_bytes=63 * 1024)
stream.launch(module("helper"), "too_large", 1, 32, shared_bytes=64 * 1024)
"""


def test_a_small_card_has_its_own_code_and_its_own_limit_on_shared_memory():
    pytest.importorskip("cupy")
    with hooks.in_workers(card={"architecture": 75}):
        done = subprocess.run([sys.executable, "-c", ON_A_MOCK_HOPPER], capture_output=True, text=True)
    assert done.stderr.endswith("too_large needs 66560 shared bytes on sm_75\n"), done.stderr
