"""DeepSeek V4 as it is published. Its logits and bits are tested with the other families'."""

import shutil

import gguf
import numpy as np
import pytest
from bare import Bare
from deepseek4_checkpoint import as_published, mtp_logits
from llama_cpp_oracle import IDS as RECORDED_IDS
from llama_cpp_oracle import RECORDED
from oracle import row_errors
from running import CPU_ALONE, settings
from tiny_models import assert_rows_agree, following, reference_model, rewrite
from topologies import DEVICES, random_ids

from strata.model.convert.converter import convert, convert_mtp
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.model.sources import resolve as source
from strata.pipeline import Config
from strata.pipeline.launch import machine
from strata.pipeline.launch.resolve import resolve
from strata.shm.errors import InputError
from strata.tools.bench.scratch_gguf import write_scratch_gguf

IDS = random_ids(40, seed=0)
PLAIN, SIDECAR = RECORDED / "deepseek4.gguf", RECORDED / "mtp-deepseek4.gguf"


def drafts(path, sidecar):
    bare, run = Bare("cpu", path, sidecar), (0, RECORDED_IDS, 0, 47, 47)
    bare.run(run)
    return bare.draft(run)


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
    other = rewrite(PLAIN, tmp_path / "other.gguf", metadata, with_a_third_axis)
    assert logits(other).tobytes() == logits(PLAIN).tobytes()
    assert drafts(other, SIDECAR).tobytes() == drafts(PLAIN, SIDECAR).tobytes()


@pytest.mark.parametrize("backend", DEVICES)
def test_the_mtp_layer_agrees_with_transformers_modules(backend, checkpoint, tiny_gguf):
    bare, drafted, folder = Bare(backend, tiny_gguf("deepseek4")), [], checkpoint("deepseek4")
    for start, end in ((0, 30), (30, 31), (31, 39)):  # past its window
        bare.run((0, IDS, start, end, end - start))
        drafted.append(bare.draft((0, IDS, start, end, end - start)))
    with following(bare.routed[2:]):  # the first two layers choose nothing
        expected = mtp_logits(reference_model(folder), folder, IDS)
    assert_rows_agree(row_errors(np.concatenate(drafted), expected), "deepseek4")


def test_the_sidecar_that_llama_cpp_converted_agrees_with_transformers_modules():
    errors = row_errors(drafts(PLAIN, SIDECAR), np.load(RECORDED / "mtp-deepseek4-logits.npy"))
    assert np.median(errors) < 0.1


def test_sidecars_of_a_checkpoint_and_in_the_layout_of_ds4_draft_alike(checkpoint, tiny_gguf, tmp_path):
    convert_mtp(checkpoint("deepseek4"), own := tmp_path / "own.gguf", "F32")
    file, tensors = GgufFile(own), []
    for tensor in file.tensors.values():
        part = tensor.name.split(".", 2)[2].removeprefix("nextn.").replace("shared_head_", "")
        parts = {part: file.read(tensor).view(np.float32).reshape(tensor.shape)}
        if part == "eh_proj.weight":
            parts = dict(zip(("e_proj.weight", "h_proj.weight"), np.hsplit(parts[part], 2), strict=True))
        tensors += [
            PendingTensor(f"mtp.0.{name}", data.shape, "F32", lambda data=data: [data.copy()])
            for name, data in parts.items()
        ]
    write_scratch_gguf(tmp_path / "ds4.gguf", {"general.architecture": "deepseek4_mtp_support"}, tensors)
    model = tiny_gguf("deepseek4")
    assert len({drafts(model, sidecar).tobytes() for sidecar in (None, own, tmp_path / "ds4.gguf")}) == 1


def test_a_model_with_dspark_runs_without_it_and_says_so(checkpoint, tmp_path, capsys):
    from safetensors.numpy import load_file, save_file

    path = shutil.copytree(checkpoint("deepseek4"), tmp_path / "dspark") / "model.safetensors"
    tensors = load_file(path)
    tensors["mtp.0.main_proj.weight"] = tensors.pop("mtp.0.e_proj.weight")
    tensors["mtp.2.markov_head.markov_w1.weight"] = tensors.pop("mtp.0.h_proj.weight")
    save_file(tensors, path)
    convert(path.parent, model := tmp_path / "model.gguf", "F32")
    resolve(Config.load(None, settings(model, CPU_ALONE)), machine.probe(), None, lambda file: None)
    assert "own drafter is of a kind that is not supported" in capsys.readouterr().err
    assert np.isfinite(logits(model)).all()

    write_scratch_gguf(sidecar := tmp_path / "dspark-model.gguf", {"general.architecture": "dflash"}, [])
    assert source.resolve(str(tmp_path)) == model
    with pytest.raises(InputError, match="is a DSpark"):
        GgufFile(model, sidecar)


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
