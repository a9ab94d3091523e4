"""A damaged header is refused with its cause, and an open model does not depend on its name."""

import os
import shutil
import struct

import pytest
from tiny_models import FEW_EXPERTS

from strata.model.architectures import trace_model
from strata.model.convert.blueprint import SMALLEST_LIMITS
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.weight_file import inherit
from strata.shm.errors import InputError


@pytest.fixture
def model(tiny_gguf, tmp_path):
    return shutil.copyfile(tiny_gguf("qwen3moe", **FEW_EXPERTS), tmp_path / "model.gguf")


def outcomes(path, key):
    """For each bit of the key's kind and value: the refusal if that bit is flipped, or None."""
    start = path.read_bytes().index(struct.pack("<Q", len(key)) + key.encode()) + 8 + len(key)
    with path.open("r+b", buffering=0) as file:
        for bit in range(64):
            (byte,) = os.pread(file.fileno(), 1, at := start + bit // 8)
            os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), at)
            try:
                trace_model(GgufFile(path), SMALLEST_LIMITS)
                yield None
            except InputError as error:
                yield str(error)
            os.pwrite(file.fileno(), bytes([byte]), at)


def test_every_flipped_bit_of_block_count_is_refused(model):
    refusals = list(outcomes(model, "qwen3moe.block_count"))
    assert refusals[0] is None  # from uint32 to int32, which is the same number
    assert all(refusals[1:])
    assert "block_count is 2147483651, but it has no tensor of block" in refusals[-1]


@pytest.mark.parametrize(
    "key", ["embedding_length", "attention.head_count", "attention.key_length", "expert_count"]
)
def test_so_is_every_flipped_bit_of_another_size(model, key):
    assert all(list(outcomes(model, f"qwen3moe.{key}"))[1:])


def test_a_file_is_read_through_inherited_descriptors_after_it_is_replaced(model):
    first = GgufFile(model)
    expected = first.read(first.tensors["output_norm.weight"]).tobytes()
    model.unlink()
    model.write_text("something else")
    second = GgufFile(model, files=inherit(first.descriptors()))
    assert second.read(second.tensors["output_norm.weight"]).tobytes() == expected
