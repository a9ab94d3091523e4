"""GGUF repositories on a local hub: checks before a download, interruptions, revisions and removal."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from local_hub import REPOSITORY, downloads, never, serving, too_large
from tiny_models import FEW_EXPERTS, rewrite
from typer.testing import CliRunner

from strata.model.gguf.reader import GgufFile
from strata.model.sources.resolve import resolve, variants
from strata.model.sources.stored import stored_models
from strata.shm.errors import InputError
from strata.tools import models

Q4, Q8 = f"{REPOSITORY}:Q4_0", f"{REPOSITORY}:Q8_0"


@pytest.fixture
def hub(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "served").mkdir()
    for quant in ("Q4_0", "Q8_0"):
        shutil.copy(tiny_gguf("qwen3moe", quant, **FEW_EXPERTS), folder / f"m-{quant}.gguf")
    with serving(folder, tmp_path, monkeypatch) as server:
        server.original = (folder / "m-Q8_0.gguf").read_bytes()
        yield server


def partials(hub):
    return list(hub.cache.rglob("*.incomplete"))


def interrupt(source):
    """Stops the download, as Ctrl-C would, once some bytes are written."""

    def progress(task, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(source, progress)


def listed():
    return {model.name.removeprefix(REPOSITORY): model.kind for model in stored_models()}


def remove(*names):
    CliRunner().invoke(models.app, ["rm", *names], catch_exceptions=False)


def test_one_type_is_fetched_into_the_cache_that_other_tools_read(hub):
    path = resolve(Q8)
    assert (path.read_bytes(), downloads(hub)) == (hub.original, ["m-Q8_0.gguf"])
    assert Path(hf_hub_download(REPOSITORY, "m-Q8_0.gguf", local_files_only=True)) == path
    assert scan_cache_dir(hub.cache).warnings == []
    hub.requests.clear()
    assert (resolve(Q8, never, never), hub.requests) == (path, [])


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_dropped_connection_is_retried_from_where_it_ended(hub, has_ranges):
    hub.has_ranges = has_ranges
    path = resolve(Q8, check=lambda header: hub.drops.extend([10_000, 0, 20_000, 30_000]))
    assert (path.read_bytes(), hub.drops, partials(hub)) == (hub.original, [], [])


def test_a_later_run_resumes(hub):
    with pytest.raises(InputError, match=r"failed at byte 70,000 .*resumes"):
        resolve(Q8, check=lambda header: hub.drops.extend([70_000, 0, 0]))
    interrupt(Q8)
    (partial,) = partials(hub)
    assert listed() == {":m-Q8_0.gguf": "unfinished download"}
    left = len(hub.original) - partial.stat().st_size
    path = resolve(Q8, check=lambda header: setattr(hub, "sent_bytes", 0))
    assert (path.read_bytes(), hub.sent_bytes, partials(hub)) == (hub.original, left, [])


def test_a_partial_file_of_an_older_revision_is_dropped(hub):
    interrupt(Q8)
    shutil.copy(hub.folder / "m-Q4_0.gguf", hub.folder / "m-Q8_0.gguf")
    hub.commit = "b" * 40
    assert resolve(Q8).read_bytes() == (hub.folder / "m-Q4_0.gguf").read_bytes()
    assert partials(hub) == []


def test_a_damaged_download_is_refused_and_not_kept(hub):
    hub.damage = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(InputError, match="SHA-256"):
        resolve(Q8)
    assert (downloads(hub), partials(hub)) == ([], [])


def test_types_from_different_commits_both_open_offline(hub, monkeypatch, tmp_path):
    first = resolve(Q4)
    hub.commit = "b" * 40
    second = resolve(Q8)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [resolve(source, never) for source in (Q4, Q8)] == [first, second]
    shutil.rmtree(tmp_path / "cache")  # Strata's own records, which another tool's downloads lack
    assert [resolve(source, never) for source in (Q4, Q8)] == [first, second]


def test_without_a_type_the_usual_one_is_fetched(hub, tmp_path):
    model = hub.folder / "m-Q8_0.gguf"
    assert resolve(REPOSITORY).name == model.name
    rewrite(model, hub.folder / "m-Q4_K_M.gguf")
    assert resolve(REPOSITORY).name == model.name  # a source keeps its meaning once it has been used
    shutil.rmtree(tmp_path / "cache")
    assert resolve(REPOSITORY).name == "m-Q4_K_M.gguf"
    shutil.rmtree(tmp_path / "cache")
    rewrite(model, hub.folder / "other-Q4_K_M.gguf")
    with pytest.raises(InputError, match="2 GGUF models matching 'Q4_K_M'"):
        resolve(REPOSITORY)


def test_side_files_are_never_models(hub):
    model = hub.folder / "m-Q8_0.gguf"
    (hub.folder / "m-Q4_0.gguf").unlink()
    hub.info = {"gguf": {"architecture": "clip"}}
    (hub.folder / "m.mmproj-Q8_0.gguf").write_text("its name says enough")
    rewrite(model, hub.folder / "vision-Q8_0.gguf", {"general.architecture": "clip"})
    rewrite(model, hub.folder / "poetry-Q8_0.gguf", {"general.type": "adapter"})
    assert [variant.name for variant in variants(REPOSITORY)] == [model.name]
    assert resolve(REPOSITORY).name == resolve(Q8).name == resolve(str(hub.folder)).name == model.name


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "llama"}, "llama"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "unheard-of"),
        ({"qwen3moe.embedding_length": 64}, "shape"),
        ({}, "no room"),
    ],
)
def test_what_a_header_shows_is_refused_before_the_download(hub, metadata, words):
    rewrite(hub.folder / "m-Q8_0.gguf", hub.folder / "other-F16.gguf", metadata)
    with pytest.raises(InputError, match=words):
        resolve(f"{REPOSITORY}:F16", never, too_large)
    assert (downloads(hub), partials(hub)) == ([], [])


def test_models_lists_and_removes_only_what_strata_fetched(hub):
    theirs = Path(hf_hub_download(REPOSITORY, "m-Q4_0.gguf"))
    resolve(Q4)
    ours = resolve(Q8)
    assert listed() == {":m-Q4_0.gguf": "in the hub's cache", ":m-Q8_0.gguf": "download"}
    assert stored_models()[1].size == len(hub.original)
    assert f"{REPOSITORY}:m-Q8_0.gguf" in CliRunner().invoke(models.app, []).stdout
    for name, words in ((Q4, "no record of fetching"), ("../served", "no stored model"), ("", "no stored")):
        with pytest.raises(InputError, match=words):
            remove(Q8, name)
    assert ours.exists()
    remove(REPOSITORY)
    assert (theirs.exists(), ours.is_symlink(), list(listed())) == (True, False, [":m-Q4_0.gguf"])
    assert scan_cache_dir(hub.cache).size_on_disk == theirs.stat().st_size


def test_a_checkpoint_and_its_conversions_are_removed_apart(hub, checkpoint):
    hub.folder = checkpoint("qwen3moe", **FEW_EXPERTS)
    converted, local = resolve(REPOSITORY), resolve(f"{hub.folder}:F16")
    assert listed() == {":checkpoint": "download", ":Q8_0": "conversion", local.name: "conversion"}
    remove(f"{REPOSITORY}:checkpoint", local.name)
    assert list(hub.cache.glob("models--*")) == [] and (hub.folder / "model.safetensors").exists()
    assert GgufFile(resolve(REPOSITORY, never, never)).paths == [converted]
    remove(Q8)
    assert listed() == {}
