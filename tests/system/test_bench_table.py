"""The second stand-in, the limit on VRAM, and the table with its chart."""

import contextlib
import json
import os
import re
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from benching import SHORT, bench, needs_peer

from strata.pipeline import Engine
from strata.shm.errors import InputError
from strata.tools.bench import compare, hooks, peer, resources, rounds, stand_in, table, vram_limit
from strata.tools.bench.drifting_embedding import embedding_and_head
from strata.tools.bench.peer_messages import Close, Load, Reply, Setting, Time

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rounds, "_SETTLE_S", 0)


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "flash-next.gguf"
    bench("stand-in", path, "--kind", "flash-next-iq2_xs", "--layers", 4, "--vocab", 2100, "--experts", 12)
    yield path
    path.unlink()


@needs_peer
def test_llama_cpp_counts_upwards_on_the_flash_next_stand_in(flash_next):
    import llama_cpp

    model = llama_cpp.Llama(str(flash_next), n_ctx=64, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(list(range(2040, 2048)))
    assert np.isfinite(model.scores[:8]).all()
    assert model.scores[:8].argmax(axis=1).tolist() == list(range(2041, 2049))


def test_the_whole_stand_in_has_the_published_types():
    kind = stand_in.KINDS["flash-next-q2_0"]
    tensors = stand_in.TensorMaker(kind, stand_in.resized(kind)).other_tensors()
    # Without the embedding and the head.
    first_shard = {"BF16": 483, "F32": 292, "Q2_0": 202, "Q3_K": 90, "IQ4_XS": 56, "Q4_K": 38, "Q5_K": 15}
    first_shard |= {"Q4_0": 16, "Q6_K": 12, "Q5_0": 7, "IQ4_NL": 7, "Q8_0": 2, "F16": 1}
    assert Counter(tensor.type_name for tensor in tensors) == Counter(first_shard) + Counter(["IQ4_NL"])
    assert sum(tensor.nbytes for tensor in tensors if "_exps" in tensor.name) == 48 * 512 * 1_382_400


def test_windows_of_ids_share_experts_as_is_published_for_flash_next():
    embedding, _ = embedding_and_head((2048, 1024), "Q3_K", "Q5_K", None)
    rows = gguf.dequantize(*embedding.pieces(), gguf.GGMLQuantizationType.Q3_K)
    chosen = np.argsort(rows @ np.random.default_rng(0).standard_normal((1024, 512), np.float32))[:, -10:]
    for window, published in ((2, 1.75), (3, 2.4), (4, 3.05)):
        distinct = [len(np.unique(chosen[start : start + window])) for start in range(2000)]
        assert np.mean(distinct) / 10 == pytest.approx(published, rel=0.04)


held_vram = Counter()


class SimulatedPeer:
    """Holds 50 MiB, its whole layers, and for each context its cache and 20 KiB for each row of a ubatch."""

    layer_bytes = 16 * 3 * 256 * 256 * 4

    def __init__(self, load, settings):
        self.settings, self._contexts = settings, {}
        held_vram[self] = 50 * MIB + (3 - load.cpu_layers) * self.layer_bytes

    def wait_for_buffers(self):
        pass

    def can_serve(self, load):
        return False

    def finish_loading(self):
        for setting in self.settings:
            self.ask(setting)
        return "simulated"

    def ask(self, request):
        if isinstance(request, Time):
            return Reply(seconds=1 + self._contexts[request.setting].cpu_share)
        opens = not isinstance(request, Close)
        setting = (
            self._contexts.setdefault(request.name, request) if opens else self._contexts.pop(request.setting)
        )
        held_vram[self] += (1 if opens else -1) * (setting.cache_bytes + setting.ubatch * 20 * 1024)
        return Reply()

    def close(self):
        held_vram[self] = 0


def test_a_total_of_vram_is_filled_and_not_exceeded(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(peer, "Peer", SimulatedPeer)
    monkeypatch.setattr(resources, "used_vram", lambda: 7 * MIB + held_vram.total())
    monkeypatch.setattr(vram_limit, "smaller_card", lambda gpu, total: contextlib.nullcontext())
    monkeypatch.setattr(compare, "require_peer", lambda: None)
    monkeypatch.setattr(compare, "hardware", lambda found, gpu: "simulated")
    monkeypatch.setattr(compare, "choose_device", lambda config: SimpleNamespace(is_gpu=True, index=0))
    options = ("--vram", "136MiB", "--set", "device.0.backend=cpu", "--json", tmp_path / "out.json")
    assert "EXCEEDED" not in bench("compare", tiny_gguf("qwen3moe"), *SHORT, *options)
    *cached, layers = json.loads((tmp_path / "out.json").read_text())["peers"]
    assert [side["vram_bytes"] for side in cached] == [88 * MIB] * 4  # all but the slack
    assert (layers["name"], layers["vram_bytes"]) == ("llama.cpp: 2 of 3 layers on the GPU", 84 * MIB)
    # Slow settings drop out after one round, and the slowest after the warm-up.
    assert [len(side["rates"].get("decode", [])) for side in cached] == [3, 1, 0, 3]


@pytest.mark.parametrize(("total", "message"), [("12GB", "--vram needs a GPU"), ("50%", "such as 12GB")])
def test_a_total_that_cannot_be_kept_is_refused(tiny_gguf, total, message):
    with pytest.raises(InputError, match=message):
        bench("compare", tiny_gguf("qwen3moe"), "--no-peer", "--set", "device=[]", "--vram", total)


@needs_peer
def test_a_peer_serves_again_and_goes_on_from_what_it_holds(tiny_gguf):
    path, setting = str(tiny_gguf("qwen4exp")), Setting(name="one", ubatch=8)
    with contextlib.closing(peer.PeerPool()) as pool:
        (first,) = pool.take({Load(path=path, gpu=None, cpu_layers=0, threads=1, context=4): [setting]})
        first.finish_loading()
        (again,) = pool.take({Load(path=path, gpu=None, cpu_layers=0, threads=1, context=8): [setting]})
        again.finish_loading()
        assert again is first
        again.ask(Time("one", [5] * 8, [6, 7]))
        assert again.ask(Time("one", [5] * 8 + [6, 7, 8], [9])).seconds  # more than it could read at once
        (other,) = pool.take(
            {Load(path=path, gpu=None, cpu_layers=1, threads=1, context=8, announces=True): []}
        )
        other.wait_for_buffers()
        assert other.finish_loading() and other is not first


@needs_peer
def test_the_table_adds_a_row_to_its_report_and_the_chart_draws_it(tiny_gguf, tmp_path, monkeypatch):
    short = {"prompts": [9], "decode": 4, "depth": 8, "one_text": True, "cores": 1}
    monkeypatch.setitem(table.ROWS, "cpu", table.Row("{model}", None, table.ROWS["cpu"].options | short))
    report, chart = tmp_path / "table.json", tmp_path / "chart.svg"
    earlier = {"row": "launch", "setup": "<a> & b", "work": "start", "unit": "s", "strata": 2, "peer": 5}
    lines = [earlier | {"peer_setting": "", "hardware": ""}]
    report.write_text(json.dumps({"format": "strata-bench-table", "version": 1, "lines": lines}))
    bench("table", tmp_path, "--row", "cpu", "--cpu-model", tiny_gguf("qwen3moe", "Q8_0"), "--json", report)
    kept, decode, prompt = json.loads(report.read_text())["lines"]
    assert (kept, decode["work"], prompt["work"]) == (lines[0], "decode", "prompt 9")

    bench("chart", report, chart)
    texts = [element.text for element in ElementTree.parse(chart).iter()]
    assert {"<a> & b", "2.50x", "qwen3moe-Q8_0", f"{decode['strata'] / decode['peer']:.2f}x"} <= set(texts)
    with pytest.raises(InputError, match="is not a report"):
        bench("chart", chart, tmp_path / "other.svg")
    with pytest.raises(InputError, match="no row 'third'; the rows are desktop"):
        bench("table", tmp_path, "--row", "third")


@pytest.mark.slow
def test_the_mtp_row_scripts_its_drafts_and_needs_no_peer(tmp_path, monkeypatch):
    path, report = tmp_path / "mtp.gguf", tmp_path / "table.json"
    stand_in.write_stand_in(path, "flash-next-q2_0", layers=4, vocabulary=2100, experts=10, mtp=True)
    short = {"prompts": [], "decode": 24, "depth": 4, "overrides": {"device": [], "speculation.window": 2}}
    monkeypatch.setitem(table.ROWS, "cpu", table.Row("{model}", None, short, right_drafts=0.75))
    output = bench("table", tmp_path, "--row", "cpu", "--cpu-model", path, "--json", report)
    accepted, offered = map(int, re.search(r"(\d+) of (\d+) drafts accepted", output).groups())
    assert 0 < accepted < offered  # left alone, the stand-in's drafts are all right
    lines = json.loads(report.read_text())["lines"]
    assert [(n["work"], n["peer"]) for n in lines] == [
        ("decode", None),
        ("decode, MTP drafts 75% right", None),
    ]
    with pytest.raises(InputError, match="none with a figure of llama"):
        bench("chart", report, tmp_path / "chart.svg")


@pytest.mark.gpu
def test_a_small_card_gives_the_same_tokens(tiny_gguf):
    overrides = {"model.source": str(tiny_gguf("qwen3moe", "Q8_0")), "device.0.expert_cache": "50%"}
    answers = {}
    for card in ({}, {"card": {"architecture": 75, "processors": 32}}):
        with hooks.in_workers(**card), Engine(overrides=overrides) as engine:
            result = engine.generate(list(range(5, 60)), max_tokens=4, ignore_eos=True, temperature=0)
            answers["as sm_75 with 32 SMs" in engine.health().description] = result.tokens
    assert answers[True] == answers[False]


def test_a_written_stand_in_frees_its_space_for_the_next_even_while_it_is_open(tmp_path, monkeypatch):
    monkeypatch.setattr(
        table.stand_in, "write_stand_in", lambda path, *_, **sizes: path.write_bytes(bytes(MIB))
    )
    with contextlib.closing(table._StandIns(tmp_path)) as files, files.path("first").open() as reader:
        second = files.path("second")
        assert os.fstat(reader.fileno()).st_blocks == 0
        assert list(tmp_path.iterdir()) == [second]
    assert not second.exists()
