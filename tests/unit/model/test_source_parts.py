"""Models that come in parts: an MTP layer from elsewhere, and an n-gram table that stays on disk."""

import json
import shutil

import pytest
from local_hub import REPOSITORY, downloads, never, serving
from safetensors.numpy import load_file, save_file
from tiny_models import HYBRIDS, rewrite

from strata.model.gguf.reader import NGRAM_TABLE, GgufFile
from strata.model.sources.resolve import resolve, resolve_mtp, variants
from strata.shm.errors import InputError
from strata.shm.folders import cache_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served", tmp_path, monkeypatch) as server:
        yield server


def contents(file):
    return {name: (tensor.shape, file.read(tensor).tobytes()) for name, tensor in file.tensors.items()}


def only(wanted):
    return lambda tensor: tensor if wanted(tensor.name) else None


def without_mtp(whole, target):
    name = GgufFile(whole).architecture
    metadata = {f"{name}.block_count": 6, f"{name}.nextn_predict_layers": None}
    return rewrite(whole, target, metadata, only(lambda name: not name.startswith("blk.6.")))


def write_shards(checkpoint, folder):
    """The MTP layer is spread over the first two of three shards. Returns its bytes."""
    tensors = load_file(checkpoint / "model.safetensors")
    places = {
        name: f"{n % (2 if name.startswith('mtp.') else 3)}.safetensors" for n, name in enumerate(tensors)
    }
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    shutil.copy(checkpoint / "config.json", folder)
    return sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith("mtp."))


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_folder_needs_only_the_shards_with_the_mtp_layer(checkpoint, tiny_gguf, tmp_path, architecture):
    whole = tiny_gguf(architecture, "Q8_0")
    trunk = without_mtp(whole, tmp_path / "models/trunk.gguf")
    write_shards(checkpoint(architecture), tmp_path)
    (tmp_path / "2.safetensors").unlink()
    sidecar = resolve_mtp(str(tmp_path), trunk)
    for model in (trunk, whole):
        joined = GgufFile(model, mtp=sidecar)
        assert contents(joined) == contents(GgufFile(whole))
        assert [
            joined.metadata[f"{architecture}.{key}"] for key in ("block_count", "nextn_predict_layers")
        ] == [7, 1]
    assert resolve_mtp(str(tmp_path), trunk, never) == sidecar == resolve_mtp(str(sidecar), trunk, never)


def test_of_a_hub_checkpoint_only_the_mtp_tensors_are_fetched(hub, checkpoint, tiny_gguf, tmp_path):
    whole = tiny_gguf("qwen4exp")
    trunk, mtp_bytes = (
        without_mtp(whole, tmp_path / "trunk.gguf"),
        write_shards(checkpoint("qwen4exp"), hub.folder),
    )

    def interrupt(task, done, total):
        if task.endswith("MTP layer") and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve_mtp(f"{REPOSITORY}:F32", trunk, interrupt)
    sidecar = resolve_mtp(f"{REPOSITORY}:F32", trunk)
    assert contents(GgufFile(trunk, mtp=sidecar)) == contents(GgufFile(whole))
    assert downloads(hub) == ["config.json", "model.safetensors.index.json"]
    assert mtp_bytes < hub.sent_bytes < 1.05 * mtp_bytes  # and the headers, the config and the index
    assert [path for path in (cache_folder() / "models").rglob("*/*") if path.is_file()] == [sidecar]
    hub.requests.clear()
    assert (resolve_mtp(f"{REPOSITORY}:F32", trunk, never), hub.requests) == (sidecar, [])


def test_the_mtp_layer_of_another_model_is_refused_before_it_is_fetched(hub, checkpoint, tiny_gguf, tmp_path):
    whole = tiny_gguf("qwen4exp")
    write_shards(checkpoint("qwen4exp"), hub.folder)
    pruned = rewrite(whole, tmp_path / "pruned.gguf", {"qwen4exp.expert_count": 8})
    with pytest.raises(InputError, match="its expert count is 16, and the model's is 8"):
        resolve_mtp(REPOSITORY, pruned, never)
    assert [name for _, name in hub.requests if name.endswith(".safetensors")] == []
    with pytest.raises(InputError, match="its architecture is qwen35moe, and the model's is qwen4exp"):
        resolve_mtp(str(tiny_gguf("qwen35moe")), whole)
    with pytest.raises(InputError, match=r"trunk.gguf has no MTP layer"):
        resolve_mtp(str(without_mtp(whole, tmp_path / "trunk.gguf")), whole)


def test_a_repository_with_a_table_and_a_sidecar_of_their_own(hub, tiny_gguf):
    whole = GgufFile(tiny_gguf("qwen4exp", "Q8_0"))
    trunk = without_mtp(whole.paths[0], hub.folder / "whole-F16.gguf")
    rewrite(trunk, hub.folder / "no-ple-m-Q8_0.gguf", change_tensor=only(lambda name: name != NGRAM_TABLE))
    rewrite(trunk, hub.folder / "ple-m-Q8_0.gguf", change_tensor=only(lambda name: name == NGRAM_TABLE))
    (hub.folder / "ple-m-Q4_0.gguf").write_text("another")
    is_repeated = only(lambda name: name.startswith(("blk.6.", "token_embd", "output.")))
    rewrite(whole.paths[0], hub.folder / "MTP/mtp-m-Q8_0.gguf", change_tensor=is_repeated)

    apart, together = variants(REPOSITORY)
    assert apart.download_bytes == sum(
        (hub.folder / f"{part}ple-m-Q8_0.gguf").stat().st_size for part in ("no-", "")
    )
    assert apart.header().tensors.keys() == together.header().tensors.keys()
    assert downloads(hub) == []

    model = resolve(f"{REPOSITORY}:Q8_0")
    assert contents(GgufFile(model, mtp=resolve_mtp(REPOSITORY, model))) == contents(whole)
    assert downloads(hub) == ["mtp-m-Q8_0.gguf", "no-ple-m-Q8_0.gguf", "ple-m-Q8_0.gguf"]
