"""However little RAM holds the experts or can be pinned, the answers keep their bits."""

import ctypes
import functools
import mmap
import os
import random
import shutil

import numpy as np
import pytest
from threaded_workers import threaded_run
from topologies import DEVICES, mixed_model, random_ids

from strata.kernels.graph import ngram_table
from strata.kernels.offload import expert_files, pinning
from strata.kernels.offload.exchange import Exchange
from strata.model.gguf.reader import GgufFile
from strata.shm import segment
from strata.shm.errors import StrataError
from strata.workers import expert_setup, messages
from strata.workers.memory_plan import plan_memory
from strata.workers.specs import DeviceSpec, RunSpec

EXPERTS, TOP_K, LAYERS = 16, 4, 3
PROMPTS = [random_ids(length, seed=length) for length in (1, 20, 150)] + [[5, 6, 7] * 9]


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


def expert_bytes(model):
    return sum(tensor.nbytes for name, tensor in GgufFile(model).tensors.items() if "_exps" in name)


@pytest.fixture(scope="module")
def total(model):
    return expert_bytes(model)


@pytest.fixture(scope="module")
def expected(model):
    """By the kind of primary: the answers with every expert in its cache."""

    @functools.cache
    def answers(backend):
        with threaded_run(model, device=device(backend, 1.0)) as run:
            return [run.answer([prompt], 24)[0] for prompt in PROMPTS]

    return answers


def device(backend, cache, **more):
    return DeviceSpec(backend=backend, cache_fraction=cache, **more)


def helper(cache):
    return device("cpu", cache, role="helper", name="helper1")


def check_counts(statistics):
    phases = (statistics.prompt, statistics.decode)
    for phase in phases:
        assert phase.lookups.total == phase.rows * TOP_K * LAYERS >= phase.disk.lookups
    assert np.sum(statistics.disk_by_expert) == sum(phase.disk.lookups for phase in phases)


@pytest.mark.parametrize("share", [1, 0.5, 0.1, 0])
def test_without_a_device_any_ram_gives_the_same_bits(model, total, expected, share):
    with threaded_run(model, expert_ram_bytes=int(share * total), speculation_rows=4, min_p=0.0) as run:
        run.loaded()
        assert run.answer(PROMPTS, 24) == expected("cpu")
        statistics = run.statistics()
    check_counts(statistics)
    assert bool(statistics.decode.disk.lookups) == bool(statistics.prompt.disk.wait_s) == (share < 1)
    assert statistics.ram.bytes <= max(share * total, 2.5 * total / (LAYERS * EXPERTS))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", DEVICES)
def test_any_ram_quota_cache_and_share_give_the_same_bits(model, total, expected, backend, seed):
    chance = random.Random(seed)
    helpers = (helper(chance.choice([0.1, 0.3])),) * (seed % 5 == 4)
    values = {
        "expert_ram_bytes": int([1, 0.5, 0.1, 0][seed % 4] * total),
        "pinned_bytes": [None, 0, total // 2][seed % 3],
        "device": device(backend, chance.choice([0, 0.2, 0.4]), helpers=helpers),
        "pcie_share": chance.choice([None, 0.0, 0.5, 1.0]),
        "chunk": chance.choice([16, 32, 256]),
        "speculation_rows": chance.choice([1, 4]),
    }
    with threaded_run(model, **values) as run:
        assert run.answer(PROMPTS[:3], 24) + run.answer(PROMPTS[3:], 24) == expected(backend)
        check_counts(run.statistics())


@pytest.mark.parametrize("pinned", [None, 0])
@pytest.mark.parametrize("backend", DEVICES)
def test_ram_needs_no_copy_of_what_the_device_holds(model, total, expected, backend, pinned):
    values = {"expert_ram_bytes": int(0.65 * total), "pinned_bytes": pinned, "chunk": 16, "pcie_share": 1.0}
    with threaded_run(model, device=device(backend, 0.45), **values) as run:
        start = run.loaded()
        assert [run.answer([prompt], 24)[0] for prompt in PROMPTS[:2]] == expected(backend)[:2]
        end = run.loaded()
    assert start.location_names == ["disk", "RAM", "primary"]
    assert set(start.locations) == set(end.locations) == {1, 2}
    assert start.locations != end.locations
    assert end.ram.written_back_bytes > total
    assert end.decode.disk.bytes == 0


def test_spare_ram_keeps_copies_of_what_a_prompts_buffers_displace(model, total):
    values = {"expert_ram_bytes": int(0.85 * total), "chunk": 32, "device": device("cpu", 0.5)}
    with threaded_run(model, **values) as run:
        start = run.loaded()
        for seed in range(3):
            run.answer([random_ids(32, seed)], 30)
        run.answer([random_ids(32, seed=9)], 1)
        end = run.statistics()
    assert end.locations.count(2) < start.locations.count(2)  # the last prompt has emptied slots
    assert end.prompt.disk.bytes == end.decode.disk.bytes == 0


@pytest.mark.parametrize("share", [None, 0.0])
@pytest.mark.parametrize("backend", DEVICES)
def test_with_nothing_pinned_the_cache_adapts_and_prompts_run_on_the_device(model, backend, share):
    with threaded_run(model, device=device(backend, 0.5), pinned_bytes=0, pcie_share=share, chunk=256) as run:
        start = run.loaded()
        run.answer([[9]], 100)
        decoded = run.statistics()
        run.answer([random_ids(250, seed=0)], 1)
        end = run.statistics()
    assert start.ram.pinned_bytes == 0
    assert decoded.ram.bounced_bytes > 0 and decoded.locations != start.locations
    assert end.ram.bounced_bytes > decoded.ram.bounced_bytes and end.prompt.lookups.pcie > 0


def test_a_prompt_reads_each_absent_expert_once_and_displaces_one_layers_worth(tiny_gguf):
    model = tiny_gguf("qwen3moe", num_hidden_layers=8)
    total = expert_bytes(model)
    with threaded_run(model, expert_ram_bytes=total * 5 // 8, chunk=256) as run:
        before = run.loaded()
        run.answer([random_ids(250, seed=0)], 1)
        after = run.loaded()
    held, kept = (np.frombuffer(each.locations, np.uint8) == 1 for each in (before, after))
    displaced, absent = (held & ~kept).sum(), (~held).sum()
    assert displaced < 1.5 * absent / 8
    assert 0.3 * total < after.prompt.disk.bytes < 1.05 * total * (absent + displaced) / held.size


@pytest.mark.parametrize("share", [1, 0.25])
def test_the_most_used_experts_are_loaded_first(model, total, share):
    sizes = {"context": 64, "chunk": 16, "slots": 1, "threads": 1, "expert_ram_bytes": int(share * total)}
    memory = plan_memory(RunSpec(model_path=str(model), spin=False, **sizes))
    exchange = Exchange(memory.exchange, segment.private(memory.exchange.total_bytes), False, 5)
    uses = np.tile(np.arange(EXPERTS, dtype=np.float64), LAYERS)
    store = expert_setup.open_store(memory, exchange, segment.private(memory.arena.total_bytes), uses)
    store.load_in_background()
    keys = exchange.arena_slots["key"]  # each read takes the first empty slot of its size
    assert (keys[: 3 * LAYERS] % EXPERTS).tolist() == [15] * LAYERS + [14] * LAYERS + [13] * LAYERS


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as memory:
        pages = (ctypes.c_uint8 * -(-len(memory) // mmap.PAGESIZE))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(memory)), pages) == 0
        return sum(page & 1 for page in pages) * mmap.PAGESIZE


@pytest.fixture
def copy(model, tmp_path):
    return uncached_copy(model, tmp_path)


def uncached_copy(model, folder):
    path = shutil.copyfile(model, folder / "copy.gguf")
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


@pytest.mark.parametrize("direct", [True, False])
def test_the_page_cache_keeps_no_copy_and_the_mode_is_told(copy, total, expected, monkeypatch, direct):
    if cached_bytes(copy):
        pytest.skip("this file system keeps its files in RAM")
    if not direct:
        monkeypatch.setattr(expert_files, "_open_direct", lambda _: None)
    with threaded_run(copy, expert_ram_bytes=total // 10) as run:
        assert run.answer(PROMPTS, 24) == expected("cpu")
        statistics, notices = run.loaded(), run.messages(messages.Notice)
    assert statistics.decode.disk.bytes > total
    assert cached_bytes(copy) < total / 10
    assert (statistics.ram.reads == "direct") == (not notices)
    assert direct or (statistics.ram.reads == "buffered and dropped" and "no direct reads" in notices[0].text)


def test_the_ngram_tables_rows_leave_the_page_cache_when_ram_is_short(tiny_gguf, tmp_path, monkeypatch):
    copy = uncached_copy(tiny_gguf("qwen4exp", "Q8_0"), tmp_path)
    if cached_bytes(copy):
        pytest.skip("this file system keeps its files in RAM")

    def cached_after_a_prompt():
        with threaded_run(copy, expert_ram_bytes=0) as run:
            run.answer([random_ids(64, seed=0)], 1)
        return cached_bytes(copy)

    unlimited = cached_after_a_prompt()
    monkeypatch.setattr(ngram_table, "_PAGE_CACHE_BYTES", mmap.PAGESIZE)
    assert cached_after_a_prompt() < unlimited / 2


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(1 << 20))


def rewrite_and_restore_its_time(path):
    status = path.stat()
    rewrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def break_reads(path):
    """Puts a descriptor that cannot be read in place of each that the run has of the file."""
    with path.open("ab") as unreadable:
        for link in os.scandir("/proc/self/fd"):
            if link.is_file() and os.path.realpath(link.path) == str(path.resolve()):
                os.dup2(unreadable.fileno(), int(link.name))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "was truncated"),
        (rewrite, "was rewritten"),
        (rewrite_and_restore_its_time, "was rewritten"),
        (break_reads, "cannot be read: Bad file descriptor"),
    ],
)
@pytest.mark.parametrize("backend", [None, *DEVICES])
def test_a_damaged_file_fails_the_run_by_name_and_gives_no_wrong_token(
    copy, total, expected, backend, damage, cause
):
    right, _ = expected(backend or "cpu")[1]
    with threaded_run(copy, expert_ram_bytes=total // 10, device=backend and device(backend, 0.2)) as run:
        run.answer([[9]], 2)
        run.sent.clear()
        damage(copy)
        with pytest.raises(StrataError, match=f"copy.gguf {cause}"):
            run.answer([PROMPTS[1]], 24)
        tokens = [each.token for each in run.messages(messages.Token)]
    assert tokens == right[: len(tokens)]


def test_a_rewritten_ngram_table_fails_the_run_even_if_ram_holds_every_expert(tiny_gguf, tmp_path):
    copy = shutil.copyfile(tiny_gguf("qwen4exp", "Q8_0"), tmp_path / "copy.gguf")
    with threaded_run(copy) as run:
        run.loaded()
        rewrite(copy)
        with pytest.raises(StrataError, match=r"copy\.gguf was rewritten"):
            run.answer([[9]], 1)


@pytest.mark.parametrize("change", ["unlink", "replace", "rename", "chmod"])
def test_a_file_that_is_deleted_replaced_or_moved_is_still_read(copy, total, expected, change):
    other = copy.with_name("other.gguf")
    other.write_bytes(b"not a model")
    changes = {
        "unlink": copy.unlink,
        "replace": lambda: other.replace(copy),
        "rename": lambda: copy.replace(other),
        "chmod": lambda: copy.chmod(0o400),
    }
    with threaded_run(copy, expert_ram_bytes=total // 10) as run:
        changes[change]()
        assert run.answer(PROMPTS[1:2], 24) == expected("cpu")[1:2]


def refusing_past(limit, monkeypatch):
    """From now on the driver refuses to pin more than so much in all."""
    pin = pinning.PinnedMemory._pin

    def limited(self, memory):
        if sum(each.nbytes for each in self._pinned) + memory.nbytes <= limit:
            return pin(self, memory)
        self.refusal = "cudaErrorMemoryAllocation"
        return False

    monkeypatch.setattr(pinning.PinnedMemory, "_pin", limited)


@pytest.mark.parametrize("backend", DEVICES)
def test_a_driver_that_refuses_gets_a_part_pinned_and_the_user_advice(
    model, total, expected, backend, monkeypatch
):
    answers = expected(backend)
    refusing_past(total * 3 // 4, monkeypatch)
    monkeypatch.setattr(expert_setup.pinning.wsl, "is_wsl", lambda: True)
    with threaded_run(model, device=device(backend, 0.25), chunk=16, pcie_share=1.0) as run:
        assert run.answer(PROMPTS, 24) == answers
        ram, (notice,) = run.statistics().ram, run.messages(messages.Notice)
    assert total / 8 < ram.pinned_bytes < total * 3 / 4 and ram.bounced_bytes
    assert "cudaErrorMemoryAllocation" in notice.text and ".wslconfig" in notice.text


@pytest.mark.gpu
def test_a_driver_that_grants_only_what_the_plan_calls_the_least_is_enough(tiny_gguf, monkeypatch):
    path = tiny_gguf("qwen4exp", "Q8_0")
    values = {"context": 512, "chunk": 64, "slots": 4, "kv_resident": 64, "device": device("cuda", 0.25)}
    with threaded_run(path, **values) as run:
        answer = run.answer(PROMPTS[1:2], 4)
    memory = plan_memory(RunSpec(model_path=str(path), threads=1, spin=False, **values))
    refusing_past(memory.least_pinned_bytes, monkeypatch)
    with threaded_run(path, **values) as run:
        assert run.answer(PROMPTS[1:2], 4) == answer
        assert run.statistics().ram.pinned_bytes == 0


def test_a_driver_that_pins_next_to_nothing_is_named(model, monkeypatch):
    refusing_past(4096, monkeypatch)
    with (
        pytest.raises(StrataError, match=r"cannot pin .* without which the GPU cannot work"),
        threaded_run(model, device=device("cpu", 0.25)),
    ):
        pass
