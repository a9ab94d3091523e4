import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from strata.kernels.quant.formats import FORMATS, TYPES_BY_ID, Format
from strata.model.gguf.reader import GgufFile
from strata.shm.errors import InputError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123456\n"
WORDS = [f"wörd {n}" * 20 for n in range(6000)]  # more than one read of the header
ARRAYS = {f"t{n}": np.arange(64 * (n + 1), dtype=np.float32).reshape(n + 1, 64) + n for n in range(8)}


def write(path, arrays=ARRAYS, alignment=None, **options):
    """With the gguf package's writer, which shares no code with our reader."""
    writer = gguf.GGUFWriter(path, "qwen3moe", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_uint64("big", 2**63 + 1)
    writer.add_int8("small", -3)
    writer.add_float64("double", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("words", WORDS)
    writer.add_array("numbers", [0.5, -2.0])
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write(folder / "whole.gguf")
    write(folder / "tiny.gguf", split_max_tensors=2)
    return folder


@pytest.fixture
def whole(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copy") / "whole.gguf"


@pytest.fixture
def shards(whole):
    return sorted(whole.parent.glob("tiny-*"))


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def assert_holds_arrays(file):
    assert list(file.tensors) == list(ARRAYS)
    for name, array in ARRAYS.items():
        tensor = file.tensors[name]
        np.testing.assert_array_equal(file.read(tensor).view(np.float32).reshape(tensor.shape), array)


def test_agrees_with_the_gguf_package(tiny_gguf):
    path = tiny_gguf("qwen3moe", "Q4_0")
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert dict(ours.metadata) == fields
    assert ours.architecture == "qwen3moe"
    for tensor, other in zip(ours.tensors.values(), theirs.tensors, strict=True):
        assert (tensor.name, tensor.type_name) == (other.name, other.tensor_type.name)
        assert (tensor.shape, tensor.offset) == (tuple(other.shape[::-1]), other.data_offset)
        assert ours.read(tensor).tobytes() == other.data.tobytes()


def test_type_sizes_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # the package still has its older size
            assert TYPES_BY_ID[kind] == Format(kind.name, kind, *sizes)


def test_metadata_of_every_kind_and_a_custom_alignment(tmp_path):
    file = GgufFile(write(tmp_path / "a.gguf", alignment=4096))
    values = [file.metadata[key] for key in ("big", "small", "double", "flag", "numbers")]
    assert values == [2**63 + 1, -3, 0.1, True, [0.5, -2.0]]
    assert file.metadata["words"] == WORDS
    assert_holds_arrays(file)


def test_parts_of_a_tensor_from_many_threads_with_short_reads(whole, monkeypatch):
    file = GgufFile(whole)
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:7]], offset))
    tensor, expected = file.tensors["t7"], ARRAYS["t7"].tobytes()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda start: file.read(tensor, start, 128).tobytes(), range(0, tensor.nbytes, 128))
    assert b"".join(parts) == expected
    assert file.read(tensor, 100).tobytes() == expected[100:]
    with pytest.raises(ValueError, match="outside"):
        file.read(tensor, 1, tensor.nbytes)


def test_any_shard_finds_the_set(shards):
    assert len(shards) == 4
    for shard in shards:
        file = GgufFile(shard)
        assert file.paths == shards
        assert file.metadata["small"] == -3
        assert_holds_arrays(file)


def test_a_first_shard_may_have_no_tensors(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=5, small_first_shard=True)
    assert_holds_arrays(GgufFile(tmp_path / "a-00002-of-00003.gguf"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks 1 of the model's 4 shards: tiny-00002-of-00004.gguf"),
        (lambda path: path.write_bytes(LFS_POINTER), "tiny-00002-of-00004.gguf is a Git LFS pointer"),
        (lambda path: os.truncate(path, 900), "tiny-00002-of-00004.gguf is truncated: it has 900 bytes"),
        (
            lambda path: shutil.copy(path.with_name("tiny-00004-of-00004.gguf"), path),
            "is shard 4 of 4, but is named as 2 of 4",
        ),
    ],
)
def test_a_bad_shard_is_named(shards, damage, message):
    damage(shards[1])
    with pytest.raises(InputError, match=message):
        GgufFile(shards[2])


def test_a_renamed_shard_is_not_taken_for_a_model(shards):
    with pytest.raises(InputError, match="is shard 1 of 4"):
        GgufFile(shards[0].rename(shards[0].with_name("model.gguf")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
        (lambda path: path.write_bytes(b""), "not a GGUF file: it is empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a GGUF file: it starts with b'<htm'"),
        (lambda path: patch(path, 4, struct.pack("<I", 1)), "has GGUF version 1"),
        (lambda path: patch(path, 4, struct.pack(">I", 3)), "big-endian"),
        (lambda path: patch(path, 8, struct.pack("<Q", 10**12)), "claims 1,000,000,000,000 tensors"),
        (lambda path: patch(path, 16, struct.pack("<Q", 10**12)), "claims 1,000,000,000,000 metadata keys"),
        (lambda path: patch(path, 24, struct.pack("<Q", 2**63)), "its header claims at least"),
        (lambda path: os.truncate(path, 5000), "truncated: it has 5,000 bytes, and its header needs"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "its last tensor needs"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(whole, damage, message):
    damage(whole)
    with pytest.raises(InputError, match=message):
        GgufFile(whole)


def test_types_that_the_kernels_lack_open_and_unknown_ones_do_not(whole):
    type_offset = whole.read_bytes().index(b"t0\x02\0\0\0") + 2 + 4 + 2 * 8
    patch(whole, type_offset, struct.pack("<I", 9))
    file = GgufFile(whole)
    assert (file.tensors["t0"].nbytes, file.tensors["t1"].format) == (72, FORMATS["F32"])
    with pytest.raises(InputError, match=r"t0 has the type Q8_1; the supported types are .*Q4_K"):
        _ = file.tensors["t0"].format
    patch(whole, type_offset, struct.pack("<I", 99))
    with pytest.raises(InputError, match="t0 in the unknown type 99"):
        GgufFile(whole)


def test_truncation_after_opening_is_an_error(whole):
    file = GgufFile(whole)
    os.truncate(whole, file.tensors["t7"].offset + 10)
    with pytest.raises(InputError, match="truncated while in use"):
        file.read(file.tensors["t7"])
