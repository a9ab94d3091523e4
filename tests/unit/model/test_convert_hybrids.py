import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import END_OF_TEXT, HYBRIDS, TURN_END

from strata.model.convert.blueprint import read_config
from strata.model.convert.converter import convert, converted_sizes
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import InputError

NGRAMS = "model.layers.1.ple.ple_embedding."


def edited(original, folder, change_tensors=lambda tensors: tensors, **fields):
    shutil.copytree(original, folder)
    save_file(change_tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def contents(path):
    file = GgufFile(path)
    metadata = {key: value for key, value in file.metadata.items() if key != "general.name"}
    return metadata, {name: (t.shape, file.read(t).tobytes()) for name, t in file.tensors.items()}


def as_published(tensors):
    """Stacked experts, a vision tower, and the prefix that comes with one."""
    for prefix in {name.partition("0.up_proj")[0] for name in tensors if ".experts.0.up_proj" in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(16)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}down_proj": down}
    renamed = {re.sub(r"^model\.", "model.language_model.", name): t for name, t in tensors.items()}
    assert "model.language_model.layers.0.mlp.experts.down_proj" in renamed
    return renamed | {"model.visual.pos_embed.weight": np.ones((4, 8), np.float32)}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_the_published_layout_converts_as_the_saved_one(checkpoint, tiny_gguf, tmp_path, architecture):
    folder = edited(checkpoint(architecture), tmp_path / "published", as_published)
    text = json.loads((folder / "config.json").read_text())
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "vision_config": {}, "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    convert(folder, tmp_path / "model.gguf", "F32")
    assert contents(tmp_path / "model.gguf") == contents(tiny_gguf(architecture))
    size = sum(tensor.nbytes for tensor in GgufFile(tmp_path / "model.gguf").tensors.values())
    assert sum(converted_sizes(read_config(folder / "config.json", "tiny"), "F32").values()) == size


def test_the_hash_keeps_its_own_end_id_and_every_digit(checkpoint, tiny_gguf):
    metadata = GgufFile(tiny_gguf("qwen4exp")).metadata
    multipliers = load_file(checkpoint("qwen4exp") / "model.safetensors")[f"{NGRAMS}layer_multipliers"]
    assert metadata["qwen4exp.ple.layer_multipliers"] == multipliers.tolist()
    assert metadata["qwen4exp.ple.eos_token_id"] == END_OF_TEXT
    assert metadata["tokenizer.ggml.eos_token_id"] == TURN_END
    assert metadata["qwen4exp.attention.compress_ratios"] == [0, 0, 4, 0, 0, 4, 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name: t for name, t in tensors.items() if not name.startswith("mtp.")},
        lambda tensors: tensors | {"mtp.layers.0.mlp.gate.weight": np.ones((32, 256), np.float32)},
    ],
    ids=["not saved", "of another expert count"],
)
def test_an_mtp_layer_that_cannot_be_had_is_left_out(checkpoint, tmp_path, change):
    convert(edited(checkpoint("qwen4exp"), tmp_path / "edited", change), tmp_path / "model.gguf", "F32")
    metadata, tensors = contents(tmp_path / "model.gguf")
    assert metadata["qwen4exp.block_count"] == 6
    assert "qwen4exp.nextn_predict_layers" not in metadata
    assert not [name for name in tensors if name.startswith("blk.6.")]


def without_a_shard(tensors):
    del tensors[f"{NGRAMS}ngram_embedding.shard_12.weight"]
    return tensors


def with_a_rounded_hash(tensors):
    return tensors | {f"{NGRAMS}layer_multipliers": np.ones(3, np.float32)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_gate_type": "silu"}, "the DeltaNet gate 'silu'"),
        ({"ple_layer_ids": [1, 2]}, "more than one n-gram layer"),
        ({"ple_embed_dim": 128}, "not of the hidden size"),
        ({"eos_token_id": None}, "no eos_token_id"),
        ({"linear_value_head_dim": 64}, "keys and values of different sizes"),
        ({"layer_types": ["linear_attention"]}, "1 layer types for 6 layers"),
        ({"layer_types": ["sliding_attention"] * 6}, "bad config.json.*sliding_attention"),
        ({"change_tensors": without_a_shard}, "the 12 shards of .* have 384 rows, .* implies 512"),
        ({"change_tensors": with_a_rounded_hash}, "table of integers as F32"),
    ],
)
def test_what_would_convert_wrongly_is_refused(checkpoint, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        convert(edited(checkpoint("qwen4exp"), tmp_path / "edited", **changes), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
