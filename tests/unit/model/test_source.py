import os
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from local_hub import REPOSITORY, downloads, never, serving, too_large
from tiny_models import FEW_EXPERTS

from strata.model.gguf.reader import GgufFile
from strata.model.sources import cache as model_cache
from strata.model.sources.resolve import resolve
from strata.shm.errors import InputError
from strata.shm.folders import cache_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3moe", **FEW_EXPERTS), tmp_path / "tiny")


@pytest.fixture
def gguf_folder(tiny_gguf, tmp_path):
    folder = tmp_path / "quants"
    (folder / "Q8_0").mkdir(parents=True)
    for name in ("m-F16", "m-BF16", "m.Q4_K_M", "m-Q4_K_S", "mmproj-F16"):
        shutil.copy(tiny_gguf("qwen3moe", "Q4_0", **FEW_EXPERTS), folder / f"{name}.gguf")
    for number in (1, 2):
        (folder / f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf").write_text(f"shard {number}")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving(folder, tmp_path, monkeypatch) as server:
        yield server


def test_the_cache_folder_follows_xdg(monkeypatch, tmp_path):
    assert cache_folder() == tmp_path / "cache/strata"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/strata"


def test_a_file_is_itself_even_with_a_colon(tiny_gguf, tmp_path):
    path = shutil.copy(tiny_gguf("qwen3moe"), tmp_path / "a:b.gguf")
    assert resolve(str(path), never, never) == path
    with pytest.raises(InputError, match="only a folder or a hub id"):
        resolve(f"{path}:Q4_0")


@pytest.mark.parametrize(
    "source", ["", "granite", "models/lost.gguf", "./lost", "/lost/folder:F16", "x" * 999]
)
def test_a_missing_path_is_not_sought_on_the_hub(hub, source):
    with pytest.raises(InputError, match="there is no file or folder"):
        resolve(source)
    assert hub.requests == []


def test_a_folder_converts_once_for_each_type(folder):
    headers = []
    default, half = resolve(str(folder), check=headers.append), resolve(f"{folder}:f16")
    planned, written = (
        {name: (tensor.shape, tensor.type_name, tensor.nbytes) for name, tensor in file.tensors.items()}
        for file in (*headers, GgufFile(default))
    )
    assert planned == written
    assert [GgufFile(path).tensors["output.weight"].type_name for path in (default, half)] == ["Q8_0", "F16"]
    assert default.is_relative_to(cache_folder())
    assert resolve(f"{folder}:Q8_0", never, never) == default


@pytest.mark.parametrize("change", ["weights", "template", "format version", "damaged conversion"])
def test_a_change_converts_again_and_drops_the_old_file(folder, monkeypatch, change):
    old = resolve(f"{folder}:F32")
    match change:
        case "weights":
            os.utime(folder / "model.safetensors", (1, 1))
        case "template":
            (folder / "chat_template.jinja").write_text("{{ messages }}")
        case "format version":
            monkeypatch.setattr(model_cache, "FORMAT_VERSION", 999)
        case "damaged conversion":
            os.truncate(old, 1000)
    calls = []
    new = resolve(f"{folder}:F32", lambda *call: calls.append(call))
    assert calls
    assert [*cache_folder().rglob("*.gguf*")] == GgufFile(new).paths


def test_refusals_come_before_the_conversion(folder, tmp_path):
    with pytest.raises(InputError, match="no room"):
        resolve(str(folder), never, too_large)
    with pytest.raises(InputError, match=r"not to Q4_K_M.*llama-quantize"):
        resolve(f"{folder}:Q4_K_M", never)
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        resolve(str(folder), never)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="holds no model"):
        resolve(str(folder))


@pytest.mark.parametrize(
    ("quant", "name"),
    [
        ("F16", "m-F16.gguf"),
        ("q4_k_m", "m.Q4_K_M.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_type_picks_among_gguf_files(gguf_folder, quant, name):
    assert resolve(f"{gguf_folder}:{quant}") == gguf_folder / name


def test_one_gguf_set_needs_no_type_and_several_do(gguf_folder):
    assert resolve(str(gguf_folder / "Q8_0")).name == "m-Q8_0-00001-of-00002.gguf"
    with pytest.raises(InputError, match=r"holds 5 GGUF models.*m-F16\.gguf"):
        resolve(str(gguf_folder))
    with pytest.raises(InputError, match="no GGUF model matching 'Q4_K'"):
        resolve(f"{gguf_folder}:Q4_K")


def test_a_hub_checkpoint_downloads_visibly_and_then_needs_no_network(hub, folder, capfd):
    ends = {}
    path = resolve(REPOSITORY, lambda task, done, total: ends.update({task: (done, total)}))
    size = (folder / "model.safetensors").stat().st_size
    assert list(ends)[-2:] == ["Downloading model.safetensors", "Converting to Q8_0"]
    assert ends["Downloading model.safetensors"] == (size, size)
    assert GgufFile(path).architecture == "qwen3moe"
    assert capfd.readouterr().out == ""

    hub.requests.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert resolve(REPOSITORY, never, never) == path
    assert hub.requests == []


def test_a_download_converts_to_another_type_offline(hub, monkeypatch):
    resolve(REPOSITORY)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert GgufFile(resolve(f"{REPOSITORY}:F32")).tensors["output.weight"].type_name == "F32"
    assert hub.requests == []


def test_a_newer_revision_counts_once_it_is_fetched(hub, folder):
    old = resolve(REPOSITORY)
    (folder / "chat_template.jinja").write_text("newer")
    hub.commit = "b" * 40
    assert resolve(REPOSITORY) == old
    hf_hub_download(REPOSITORY, "config.json")
    assert GgufFile(resolve(REPOSITORY)).metadata["tokenizer.chat_template"] == "newer"
    assert not old.exists()


def test_hub_refusals_come_before_the_weights(hub, folder):
    with pytest.raises(InputError, match="no room"):
        resolve(REPOSITORY, check=too_large)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    hub.commit = "b" * 40
    with pytest.raises(InputError, match="tests/tiny has the architecture 'llama'"):
        resolve(REPOSITORY)
    assert "model.safetensors" not in downloads(hub)
    with pytest.raises(InputError, match="neither a file or folder here nor a model"):
        resolve("tests/absent")
