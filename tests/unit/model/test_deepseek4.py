"""DeepSeek V4 as it is published. Its logits and bits are tested with the other families'."""

import gguf
import numpy as np
import pytest
from bare import Bare
from deepseek4_checkpoint import as_published
from tiny_models import rewrite
from topologies import random_ids

from strata.model.convert.converter import convert
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.shm.errors import InputError

IDS = random_ids(40, seed=0)


def logits(path):
    return Bare("cpu", path).read(0, IDS, [0, 40])


def test_the_published_checkpoint_keeps_its_fp4_experts(checkpoint, tiny_gguf, tmp_path):
    floats = as_published(checkpoint("deepseek4"), tmp_path / "published")
    convert(tmp_path / "published", tmp_path / "model.gguf", "F32")
    file, usual = GgufFile(tmp_path / "model.gguf"), GgufFile(tiny_gguf("deepseek4"))
    assert {key: value for key, value in file.metadata.items() if key.startswith("deepseek4.")} == {
        key: value
        for key, value in usual.metadata.items()
        if key.startswith("deepseek4.") and "attn_factor" not in key
    }
    up, low = (file.read(file.tensors[f"blk.1.{name}.weight"]) for name in ("ffn_up_exps", "attn_q_a"))
    up = gguf.dequantize(up, gguf.GGMLQuantizationType.MXFP4).reshape(16, -1)
    np.testing.assert_array_equal(up[3], floats["model.layers.1.ffn.experts.3.w3.weight"].ravel())
    np.testing.assert_array_equal(low.view(np.float32), floats["model.layers.1.attn.wq_a.weight"].ravel())
    assert np.isfinite(logits(tmp_path / "model.gguf")).all()


def test_files_differ_in_the_grouped_matrix_and_may_promise_an_mtp_layer_that_they_lack(tiny_gguf, tmp_path):
    def with_a_third_axis(tensor):
        shape = (2, tensor.shape[0] // 2, tensor.shape[1]) if "attn_output_a" in tensor.name else tensor.shape
        return PendingTensor(tensor.name, shape, tensor.type_name, tensor.pieces)

    metadata = {"deepseek4.nextn_predict_layers": 1}
    other = rewrite(tiny_gguf("deepseek4"), tmp_path / "other.gguf", metadata, with_a_third_axis)
    assert logits(other).tobytes() == logits(tiny_gguf("deepseek4")).tobytes()


def test_a_table_that_names_a_missing_expert_is_refused(tiny_gguf, tmp_path):
    def spoiled(tensor):
        ids = np.full(tensor.shape, 16, np.int32)
        return (
            PendingTensor(tensor.name, tensor.shape, "I32", lambda: [ids])
            if "tid2eid" in tensor.name
            else tensor
        )

    with pytest.raises(InputError, match="ids below 16"):
        logits(rewrite(tiny_gguf("deepseek4"), tmp_path / "model.gguf", change_tensor=spoiled))
