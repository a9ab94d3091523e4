"""Puts mock_driver.c in the place of the CUDA driver, for processes that start from now on."""

import subprocess
from pathlib import Path


def install(monkeypatch, tmp_path_factory, **settings):
    library = tmp_path_factory.getbasetemp() / "mock-driver" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir()
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True
        )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    for name, value in settings.items():
        monkeypatch.setenv(f"MOCK_{name.upper()}", str(value))
