"""The package runs the main job away from the checkout."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from running import CPU_DEVICE, read_rows, set_options, settings

ROOT = Path(__file__).parents[2]
PIP = ["-P", "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

pytestmark = pytest.mark.timeout(900)


def call(*command, cwd):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed to a repository of its own."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "Snapshot"]):
        call("git", *arguments, cwd=copy)
    return copy


def test_a_source_archive_holds_every_file(repository, tmp_path):
    call(
        sys.executable,
        "-P",
        "-m",
        "build",
        "--sdist",
        "--no-isolation",
        "-x",
        "-o",
        ".",
        repository,
        cwd=tmp_path,
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert set(call("git", "ls-files", cwd=repository).splitlines()) <= packed


def test_a_wheel_from_a_git_url_runs_the_main_job(repository, tiny_gguf, tmp_path):
    """pip installs a git URL by way of its wheel, so one build covers both ways."""
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    call(sys.executable, "-P", "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    # A folder named in a .pth file lends its packages, but not the hook of the editable install.
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    # Unoptimized and with one of the five builds of the CPU kernels, it compiles far sooner.
    defines = ("CMAKE_CXX_FLAGS_RELEASE=-O0", "STRATA_X86_KERNELS=OFF")
    quick = [f"--config-settings=cmake.define.{each}" for each in defines]
    call(python, *PIP, "wheel", *OFFLINE, *quick, f"git+{repository.as_uri()}", cwd=tmp_path)
    (package,) = tmp_path.glob("*.whl")
    call(python, *PIP, "install", "--ignore-installed", *OFFLINE, package, cwd=tmp_path)
    location = call(python, "-c", "import strata.pipeline as p; print(p.__file__)", cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(venv)

    shutil.copy(ROOT / "strata.toml", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    options = set_options(
        settings(tiny_gguf("granitemoe"), CPU_DEVICE, cpu__isa="portable", sampling__max_tokens=2)
    )
    rows = read_rows(call(venv / "bin/strata", "run", "--config", "strata.toml", *options, cwd=tmp_path))
    prompts = (ROOT / "examples/prompts.jsonl").read_text().splitlines()
    assert [row["id"] for row in rows if row["tokens"]] == [json.loads(line)["id"] for line in prompts]
    # CUDA's sources and the timeline's page are read at run time.
    folders = [folder.name for folder in (site_packages / "strata").iterdir()]
    sources = call("git", "ls-files", *folders, cwd=repository).splitlines()
    assert {"kernels/cuda/experts.cu", "tools/inspect/timeline/page.js"} <= set(sources)
    assert [name for name in sources if not (site_packages / "strata" / name).is_file()] == []
