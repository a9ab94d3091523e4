"""The MTP drafter: its drafts are the layer's own, they save steps, and they change no answer."""

import re

import msgspec
import numpy as np
import pytest
from local_core import answer, local_core
from running import CPU_ALONE, settings
from tiny_models import END_OF_TEXT, HYBRIDS, TURN_END, reference_mtp_logits, rewrite
from topologies import DEVICES, on_device, outcome, random_ids

from strata.kernels.offload.exchange import Exchange
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Engine, InputError
from strata.workers import messages
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.primary.speculation.policy import Speculation

COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "sampling__max_tokens": 60}
COUNTED = 200


def write_counter(source, path):
    """A model that counts. Its MTP layer counts too, but only if token and hidden state are both right."""
    width = 256
    embedding = np.eye(300, width, dtype=np.float32)
    successor = np.zeros((width, width), np.float32)
    successor[(np.arange(COUNTED) + 1) % COUNTED, np.arange(COUNTED)] = 1
    given = {
        "^token_embd": embedding,
        "^output.weight": 3 * embedding @ successor,
        "eh_proj": np.hstack([np.eye(width, dtype=np.float32), successor]),
        "norm": 1,
        "attn_output|ssm_out|ffn_down|ple_value|hc_(head_)?up": 0,
    }

    def change(tensor):
        values = next((values for name, values in given.items() if re.search(name, tensor.name)), None)
        if values is None:
            return tensor
        values = np.full(tensor.shape, values, np.float32)
        return PendingTensor(tensor.name, tensor.shape, "F32", lambda: [values.view(np.uint8)])

    return rewrite(source, path, change_tensor=change)


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_right_drafts_are_accepted(tiny_gguf, tmp_path, architecture, backend):
    """No token comes twice, so "auto" has no suffix to draft from."""
    model = write_counter(tiny_gguf(architecture), tmp_path / "counter.gguf")
    with Engine(overrides=settings(model, on_device(backend), model__context=512, **COMMON)) as engine:
        futures = {first: engine.submit(list(range(first - 9, first))) for first in (10, 50, 130)}
        for first, future in futures.items():
            assert future.result().tokens == list(range(first, first + 60))
        assert engine.generate([7], temperature=0.5, seed=1).tokens == list(range(8, 68))
        drafts = engine.statistics().drafts
    assert drafts.accepted == drafts.offered > 40


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_drafts_that_are_right_by_chance_change_no_bit(tiny_gguf, architecture, backend):
    """With two tokens to choose from, a random layer is right about every other time."""
    two_tokens = {"logit_bias": {40: 100, 41: 100}, "seed": 3}
    requests = [(random_ids(20 * i + 1, i), two_tokens | {"temperature": 4 * (i % 2)}) for i in range(4)]
    outcomes, totals = [], []
    for drafter in ("none", "mtp"):
        changes = {"speculation__drafter": drafter, "speculation__min_p": 0.0, "prefill__chunk": 24}
        overrides = settings(tiny_gguf(architecture, "Q8_0"), on_device(backend), **COMMON, **changes)
        with Engine(overrides=overrides) as engine:
            futures = [engine.submit(prompt, **options) for prompt, options in requests]
            outcomes.append([outcome(future.result()) for future in futures])
            totals.append(engine.statistics())
    assert outcomes[0] == outcomes[1]
    assert 0 < totals[1].drafts.accepted < totals[1].drafts.offered
    assert totals[0].expert_bytes < totals[1].expert_bytes  # the layer is loaded only if it is used


@pytest.fixture
def eager_drafts(monkeypatch):
    """To a core in this process, drafts seem free and likely, so it goes on trying several."""
    measure = Speculation.measure
    monkeypatch.setattr("strata.workers.primary.speculation.mtp._LEARNING_RATE", 0)
    monkeypatch.setattr("strata.workers.primary.speculation.costs._PRIOR_COST", 0)
    monkeypatch.setattr(Speculation, "measure", lambda self, batch, _: measure(self, batch, 1))


@pytest.mark.usefixtures("eager_drafts")
def test_drafts_keep_to_a_grammar_up_to_its_end(tiny_gguf):
    metadata = Tokenizer(GgufFile(tiny_gguf("qwen35moe"))).metadata
    start = messages.Start(
        0, [5, 6], 100, messages.SamplingParams(), [TURN_END, END_OF_TEXT], "start: /(yes, |no, ){5}done/"
    )
    outcomes = []
    for rows in (1, 6):
        sent = []
        core = local_core(
            tiny_gguf("qwen35moe"), sent, context=128, chunk=16, speculation_rows=rows, drafter="mtp"
        )
        core.handle(messages.Vocabulary(msgspec.msgpack.encode(metadata)))
        outcomes.append(answer(core, sent, start))
    core.handle(messages.AskStatistics(1))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0][-1] in start.stop_ids
    assert sent[-1].drafts.accepted > 10  # what the grammar forces


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_the_drafts_are_those_of_transformers(checkpoint, tiny_gguf, monkeypatch, architecture):
    """Through chunks, accepted drafts and rejected ones, the layer is given the right rows."""
    drafted, take_drafts = [], MtpDrafter._take_drafts

    def note_drafts(drafter, generations):
        take_drafts(drafter, generations)
        drafted.extend((list(each.tokens), list(drafter.chains[each].tokens)) for each in generations)

    monkeypatch.setattr(MtpDrafter, "_take_drafts", note_drafts)
    core = local_core(tiny_gguf(architecture), [], context=128, chunk=7, speculation_rows=4, drafter="mtp")
    allowed = [40, 41]
    params = messages.SamplingParams(logit_bias=dict.fromkeys(allowed, 100))
    core.handle(messages.Start(0, random_ids(12, seed=0), 100, params, []))
    while core.step():
        pass

    def best(logits):
        return allowed[logits[allowed].argmax()]

    first_logits = reference_mtp_logits(checkpoint(architecture), drafted[-1][0])
    firsts = [(chain[0], best(first_logits[len(text) - 2])) for text, chain in drafted if len(chain) == 1]
    assert len(firsts) < 99  # so some were accepted
    assert {ours for ours, _ in firsts} == set(allowed)
    assert [ours for ours, _ in firsts] == [theirs for _, theirs in firsts]
    deeper = [(text, chain) for text, chain in drafted if len(chain) > 1]
    for text, chain in deeper[:: len(deeper) // 4]:
        assert chain[-1] == best(reference_mtp_logits(checkpoint(architecture), text, chain[:-1])[-1])


@pytest.mark.usefixtures("eager_drafts")
def test_accepted_drafts_age_the_expert_cache(tiny_gguf, tmp_path, monkeypatch):
    advances, start_step = [], Exchange.start_step

    def note_advance(exchange, step, advance, begin, layers, *more):
        advances.extend([advance] * (layers.start == 0))  # the MTP layer's passes do not count
        start_step(exchange, step, advance, begin, layers, *more)

    monkeypatch.setattr(Exchange, "start_step", note_advance)
    model = write_counter(tiny_gguf("qwen35moe"), tmp_path / "counter.gguf")
    core = local_core(model, sent := [], context=128, chunk=16, speculation_rows=4, drafter="mtp")
    answer(core, sent, messages.Start(0, [7], 60, messages.SamplingParams(), []))
    assert len(advances) < 30 and 60 - 4 < sum(advances) <= 60


def test_a_layer_that_is_never_right_is_reported_once(tiny_gguf, capsys):
    with Engine(overrides=settings(tiny_gguf("qwen35moe", "Q8_0"), CPU_ALONE, **COMMON)) as engine:
        for seed in range(3):
            engine.generate(random_ids(9, seed))
    assert capsys.readouterr().err.count("of the MTP layer's first") == 1


def test_the_layer_may_come_from_another_file(tiny_gguf, tmp_path):
    sidecar = write_counter(tiny_gguf("qwen35moe"), tmp_path / "sidecar.gguf")
    model = write_counter(tiny_gguf("qwen35moe", mtp=False), tmp_path / "model.gguf")
    overrides = settings(model, speculation__drafter="mtp", **COMMON)
    with pytest.raises(InputError, match=r"no MTP layer.*model\.mtp"):
        Engine(overrides=overrides)
    with pytest.raises(InputError, match=r"model\.mtp: .*missing\.gguf"):
        Engine(overrides=overrides | {"model.mtp": tmp_path / "missing.gguf"})
    with Engine(overrides=overrides | {"model.mtp": sidecar}) as engine:
        assert engine.generate([7]).tokens == list(range(8, 68))
        drafts = engine.statistics().drafts
    assert drafts.accepted == drafts.offered > 0
