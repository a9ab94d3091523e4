import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import GRANITE, tiny_checkpoint

from strata.model.convert.converter import convert
from strata.tools.bench import hooks

# Pinned before XDG_CACHE_HOME moves, so that tests find the models that are downloaded already.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))

# A script's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def _has_gpu():
    # In a child, so that the test process itself never holds a CUDA context.
    probe = "import cupy; assert cupy.cuda.runtime.getDeviceCount()"
    return subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--gpu-as", type=int, metavar="SM", help="Take an older card's code paths: 75 or 86.")


@pytest.fixture(scope="session", autouse=True)
def older_card(pytestconfig):
    architecture = pytestconfig.getoption("--gpu-as")
    card = {"card": {"architecture": architecture}} if architecture else {}
    hooks.install(**card)
    with hooks.in_workers(**card):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("no usable CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Parallel test processes share one cache, so that Granite is converted once."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(architecture, **config_overrides) is the folder of a tiny model, shared by all tests."""

    @functools.cache
    def make(architecture, **config_overrides):
        return tiny_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **config_overrides)

    return make


@pytest.fixture(scope="session")
def tiny_gguf(checkpoint, tmp_path_factory):
    """tiny_gguf(architecture, quant, **config_overrides) is that checkpoint, converted."""

    @functools.cache
    def make(architecture, quant="F32", **config_overrides):
        path = tmp_path_factory.mktemp("gguf") / f"{architecture}-{quant}.gguf"
        convert(checkpoint(architecture, **config_overrides), path, quant)
        return path

    return make


@pytest.fixture(scope="session")
def granite_folder():
    """The real checkpoint. Mark tests that use it `granite`."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
