"""The devices' picks against transformers' logits processors."""

import numpy as np
import pytest
from backends import BACKENDS, constant, run, started
from running import settings
from topologies import random_ids

from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.program import Limits
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops.experts import add_experts, gate
from strata.kernels.ops.sampling import sample
from strata.kernels.quant.formats import F32
from strata.pipeline import Engine, InputError
from strata.shm import segment
from strata.workers.messages import SamplingParams, Start
from strata.workers.primary.sampler import Sampler

VOCABULARY, OUTPUTS = 1101, 64
LOGITS = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32) * 3
LOGITS[[700, 20, 900]] = LOGITS.max() + 0.25  # a tie at the top
PROMPT = [20, 5, int(np.argsort(LOGITS)[-4])]


class TokenSampler:
    """A back end whose logits are given."""

    def __init__(self, name):
        trace = Trace(Limits(OUTPUTS, 64, 1, 1), experts=1, top_k=1, epsilon=0)
        zeros = Operand(constant(np.zeros((OUTPUTS, 32), np.float32)), 32, None)
        add_experts(trace, zeros, zeros, gate(trace, zeros, zeros.values), ExpertShape(F32, F32, 32, 32))
        self.logits = constant(np.tile(LOGITS, (OUTPUTS, 1)))
        sample(trace, Rows(self.logits, VOCABULARY))
        program = trace.finish()
        self.backend = started(name, program, segment.private(program.experts.total_bytes))

    def pick(self, seeds, drafts=(), accepted=(), **options):
        picks = []
        for first in range(0, len(seeds), OUTPUTS):
            chunk = seeds[first : first + OUTPUTS]
            for output, seed in enumerate(chunk):
                start = Start(
                    request=0,
                    tokens=PROMPT,
                    max_tokens=9,
                    params=SamplingParams(seed=seed, **options),
                    stop_ids=[],
                )
                sampler = Sampler(start, VOCABULARY, None)
                for token in accepted:
                    sampler.accept(token)
                sampler.describe(self.backend.batch, output, output, list(drafts))
            run(self.backend, OUTPUTS, len(chunk))
            picks.append(self.backend.batch.samples[: len(chunk)].copy())
        return np.concatenate(picks)


@pytest.fixture(scope="module", params=BACKENDS)
def picker(request):
    return TokenSampler(request.param)


def distribution(temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    import torch
    import transformers

    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([PROMPT]), torch.tensor(LOGITS[None]))
    return scores.double().softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 2.5, "top_k": 12},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 3.0, "top_k": 40, "top_p": 0.6, "min_p": 0.05, "repetition_penalty": 1.3},
    ],
)
def test_frequencies_match_the_distribution(picker, options):
    draws, expected = 3200, distribution(**options)
    counts = np.bincount(picker.pick(range(draws), **options)["token"], minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    common = expected * draws >= 10
    assert counts[common].all()
    found = np.append(counts[common], counts[~common].sum())
    wanted = np.append(expected[common], expected[~common].sum() + 1e-9) * draws
    chi_square = ((found - wanted) ** 2 / wanted).sum()
    assert chi_square < len(found) + 4 * np.sqrt(2 * len(found))


def test_every_back_end_draws_the_same_tokens(picker):
    options = {"temperature": 1.7, "top_k": 50, "top_p": 0.95, "logprobs": 3}
    assert (
        picker.pick(range(64), **options).tobytes()
        == TokenSampler("portable").pick(range(64), **options).tobytes()
    )


def test_ties_go_to_the_lowest_token(picker):
    assert picker.pick([0])["token"] == 20
    assert set(picker.pick(range(64), temperature=1.0, top_k=2)["token"]) == {20, 700}
    assert set(picker.pick(range(64), temperature=1.0, top_p=0.0)["token"]) == {20}
    assert set(picker.pick(range(64), temperature=1e-30)["token"]) == {20, 700, 900}


def test_penalties_and_bias(picker):
    assert picker.pick([0], repetition_penalty=1.1)["token"] == 700  # 20 is in the prompt
    assert picker.pick([0], presence_penalty=0.1)["token"] == 20  # which this one ignores
    assert picker.pick([0], [20, 700], presence_penalty=0.1)["token"] == 900
    assert picker.pick([0], [20, 20, 700, 900, 900], frequency_penalty=0.05)["token"] == 700
    assert picker.pick([0], logit_bias={3: 100.0})["token"] == 3


def test_accepted_tokens_are_penalized_like_drafts(picker):
    tokens = np.argsort(-LOGITS)[[0, 1, 1, 3, 5, 1, 0, 8]].tolist()
    options = {
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
        "temperature": 1.0,
    }
    options["logit_bias"] = {tokens[1]: 0.7, VOCABULARY - 1: 9.0}
    picks = [
        picker.pick(range(64), tokens[count:], tokens[:count], **options)["token"].tolist()
        for count in (0, 3, 8)
    ]
    assert picks[0] == picks[1] == picks[2]
    assert len(set(picks[0])) > 5


def test_logprobs_are_those_of_the_plain_logits(picker):
    (pick,) = picker.pick([0], logit_bias={3: 100.0}, temperature=0.5, logprobs=20)
    expected = np.log(distribution(1.0))
    order = np.argsort(-LOGITS, kind="stable")[:20]
    assert pick["logprob"] == pytest.approx(expected[3], abs=1e-5)
    assert pick["alternatives"]["token"].tolist() == order.tolist()
    np.testing.assert_allclose(pick["alternatives"]["logprob"], expected[order], atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", BACKENDS)
def test_logits_that_are_not_finite_give_no_token(name, bad):
    picker = TokenSampler(name)
    picker.backend.write(picker.backend.address_of(picker.logits) + 4 * (VOCABULARY - 1), np.float32([bad]))
    assert picker.pick([0, 1], temperature=1.0)["token"].tolist()[0] == -1


def test_the_settings_reach_the_device_through_the_engine(tiny_gguf):
    with Engine(overrides=settings(tiny_gguf("qwen3moe"), sampling__ignore_eos=True)) as engine:
        prompt = random_ids(9, seed=1)
        greedy = engine.generate(prompt, logprobs=2)
        assert greedy.seed is None
        assert [entry.top[0] for entry in greedy.logprobs] == [(e.token, e.logprob) for e in greedy.logprobs]
        assert engine.generate(prompt, temperature=5, top_k=1).tokens == greedy.tokens
        assert engine.generate(prompt, logit_bias={7: 100}).tokens == [7] * 8
        assert len(set(engine.generate(prompt, max_tokens=40, presence_penalty=100).tokens)) == 40

        stopped = engine.generate(prompt, stop_ids=[greedy.tokens[2]])
        assert (stopped.tokens[-1], stopped.finish_reason) == (greedy.tokens[2], "stop")
        unseeded = engine.generate(prompt, temperature=2)
        assert engine.generate(prompt, temperature=2, seed=unseeded.seed).tokens == unseeded.tokens
        with pytest.raises(InputError, match="token id 300 is outside the vocabulary"):
            engine.generate(prompt, logit_bias={300: 1})
