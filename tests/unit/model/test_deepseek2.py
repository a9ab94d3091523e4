"""What published `deepseek2` files do differently from the ones that the converter writes."""

import gguf
import numpy as np
import pytest
from bare import Bare
from oracle import row_errors
from tiny_models import rewrite
from topologies import random_ids

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.shm.errors import InputError

IDS = random_ids(40, seed=0)


def logits(path):
    return Bare("cpu", path, mtp=False).read(0, IDS, [0, 40])


@pytest.mark.parametrize(("type_name", "tolerance"), [("F32", 0), ("Q8_0", 0.05)])
def test_an_early_file_has_one_matrix_for_keys_and_values(type_name, tolerance, tiny_gguf, tmp_path):
    file = GgufFile(path := tiny_gguf("deepseek2"))

    def floats(name):
        return file.read(file.tensors[name]).view(np.float32).reshape(file.tensors[name].shape)

    def joined(tensor):
        if "attn_k_b" not in tensor.name:
            return None if "attn_v_b" in tensor.name else tensor
        both = np.hstack([floats(tensor.name).swapaxes(1, 2), floats(tensor.name.replace("k_b", "v_b"))])
        both = both.reshape(-1, both.shape[-1])
        data = gguf.quantize(both, gguf.GGMLQuantizationType[type_name])
        return PendingTensor(tensor.name.replace("k_b", "kv_b"), both.shape, type_name, lambda: [data])

    keys = [f"deepseek2.attention.{part}_length" for part in ("key", "value")]
    metadata = {key: file.metadata[f"{key}_mla"] for key in keys} | {f"{key}_mla": None for key in keys}
    early = rewrite(path, tmp_path / "early.gguf", metadata, joined)
    assert np.median(row_errors(logits(early), logits(path))) <= tolerance


def test_a_selection_bias_means_sigmoid_routing_where_the_key_is_missing(tiny_gguf, tmp_path):
    bare = rewrite(tiny_gguf("deepseek2"), tmp_path / "bare.gguf", {"deepseek2.expert_gating_func": None})
    assert logits(bare).tobytes() == logits(tiny_gguf("deepseek2")).tobytes()


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"expert_gating_func": 1, "expert_weights_norm": None, "expert_group_count": 1}, "DeepSeek V2"),
        ({"attention.kv_lora_rank": 1024}, "the latent at most 512"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(metadata, reason, tiny_gguf, tmp_path):
    changes = {f"deepseek2.{key}": value for key, value in metadata.items()}
    with pytest.raises(InputError, match=reason):
        logits(rewrite(tiny_gguf("deepseek2"), tmp_path / "model.gguf", changes))
