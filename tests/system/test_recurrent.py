"""Models with recurrent state: the same bits however they are run, and snapshots where they are needed."""

import random

import pytest
from local_core import answer, drained, local_core
from msgspec.structs import replace
from running import CPU_ALONE, read_rows, set_options, settings, strata, write_rows
from serving import serving, user
from tiny_models import CHAT_TEMPLATE, HYBRIDS, rewrite
from topologies import DEVICES, on_device, outcome, random_ids, scripted_drafts

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Engine, Request
from strata.workers import messages

LAYERS, TOP_K, LENGTH = 6, 4, 24
COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "sampling__max_tokens": LENGTH}
SAMPLED = {"temperature": 1.2, "seed": 7, "frequency_penalty": 0.3}
REQUESTS = [
    (random_ids(length, seed=length), SAMPLED if index % 2 else {})
    for index, length in enumerate((1, 7, 40, 64, 129, 200))
]
# As Qwen's does, it opens a thought that later prompts leave out.
THINKING_TEMPLATE = CHAT_TEMPLATE.replace("assistant\\n", "assistant\\n<think>\\n")


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tiny_gguf):
    return tiny_gguf(request.param, "Q8_0")


@pytest.fixture(scope="module", params=DEVICES)
def plain(request, model):
    """An engine that keeps no snapshot and tries no draft, and its answers."""
    topology = CPU_ALONE if request.param == "cpu" else on_device("cuda", "100%")
    changes = {"speculation__drafter": "none", "prefill__parked": 0, "model__context": 1024}
    with Engine(overrides=settings(model, topology, **COMMON, **changes)) as engine:
        results = [engine.generate(prompt, **options) for prompt, options in REQUESTS]
        yield request.param, engine, results


def start(model, backend, cache="25%", **changes):
    topology = CPU_ALONE if (backend, cache) == ("cpu", None) else on_device(backend, cache or "25%")
    return Engine(overrides=settings(model, topology, **COMMON | changes))


def answer_all(engine):
    return [engine.generate(prompt, **options) for prompt, options in REQUESTS]


def test_the_hash_names_the_parts_of_the_state(plain, model):
    parts = {"kv", "delta_rule"} | ({"indexer", "ngram"} if "qwen4exp" in model.name else set())
    assert set(plain[2][0].state_hash) == parts
    for part in parts:
        assert len({result.state_hash[part] for result in plain[2]}) == len(REQUESTS)


@pytest.mark.parametrize(
    ("chunk", "cache", "share", "drafter"),
    [
        (1, None, 0.0, "none"),
        (13, "0%", 0.5, "mtp"),
        ("auto", "25%", "auto", "auto"),
    ],
)
def test_chunks_shares_drafters_and_warm_prefixes_change_no_bit(plain, model, chunk, cache, share, drafter):
    backend, _, expected = plain
    changes = {"prefill__chunk": chunk, "planner__pcie_share": share, "speculation__drafter": drafter}
    with start(model, backend, cache, speculation__min_p=0.0, **changes) as engine:
        cold, warm = answer_all(engine), answer_all(engine)
        statistics = engine.statistics(detailed=True)
    assert list(map(outcome, cold)) == list(map(outcome, warm)) == list(map(outcome, expected))
    assert [result.usage.cached_tokens for result in cold + warm] == [0] * 7 + [6, 39, 63, 128, 199]

    rows = sum(r.usage.prompt_tokens - r.usage.cached_tokens + LENGTH - 1 for r in cold + warm)
    rows += statistics.drafts.offered - statistics.drafts.accepted
    assert sum(result.lookups.total for result in cold + warm) == rows * TOP_K * LAYERS  # no MTP row counts
    assert statistics.layers == len(statistics.by_expert) == LAYERS
    assert drafter != "mtp" or statistics.drafts.offered


def test_rejected_drafts_and_stop_strings_leave_no_trace(plain, model, monkeypatch, tmp_path):
    backend, cold, expected = plain
    script = scripted_drafts(monkeypatch, tmp_path, [prompt for prompt, _ in REQUESTS])
    changes = {"speculation__drafter": "suffix", "speculation__window": 64, "planner__pcie_share": 1.0}
    with start(model, backend, "50%", prefill__chunk=100, **changes) as engine:
        for wrong_every in (None, 1, 3):
            script(expected, wrong_every)
            before = engine.statistics().drafts
            futures = [engine.submit(prompt, **options) for prompt, options in REQUESTS]
            assert [outcome(future.result()) for future in futures] == list(map(outcome, expected))
            after = engine.statistics().drafts
            offered, accepted = after.offered - before.offered, after.accepted - before.accepted
            assert offered > 0
            assert {None: accepted == offered, 1: accepted == 0, 3: 0 < accepted < offered}[wrong_every]

        # The router sees the stop string when the state has long gone past it.
        script(expected)
        for (prompt, options), whole in list(zip(REQUESTS, expected, strict=True))[1::2]:
            stop = next(letter for letter in whole.text[3:] if letter.isascii())
            stopped = engine.generate(prompt, stop=stop, **options)
            assert stopped.finish_reason == "stop"
            limited = cold.generate(prompt, max_tokens=len(stopped.tokens), **options)
            assert outcome(stopped) == outcome(limited)
            assert outcome(cold.generate(prompt, stop=stop, **options)) == outcome(limited)


def test_requests_that_crowd_each_other_out_change_no_bit(plain, model):
    """In a context of 256 they cannot all keep their pages. A megabyte holds two snapshots."""
    backend, cold, expected = plain
    order = random.Random(0).sample(list(range(len(REQUESTS))) * 2, 2 * len(REQUESTS))
    with start(model, backend, None, prefill__parked="1MB", prefill__chunk=96, job__slots=5) as engine:
        futures = [engine.submit(REQUESTS[index][0], **REQUESTS[index][1]) for index in order]
        assert [outcome(future.result()) for future in futures] == [outcome(expected[i]) for i in order]
        # These start in a page each and grow to three, so the youngest must give way.
        prompts = [random_ids(60, seed) for seed in range(5)]
        futures = [engine.submit(prompt, max_tokens=80) for prompt in prompts]
        assert outcome(futures[-1].result()) == outcome(cold.generate(prompts[-1], max_tokens=80))
        assert all(len(future.result().tokens) == 80 for future in futures)
        assert engine.statistics().used_pages == 0


@pytest.mark.parametrize(("seed", "offloaded"), list(enumerate([0, 1 << 20, 1 << 25])))
def test_random_traffic_changes_no_bit(model, seed, offloaded):
    """Forks, continuations, cancels and answers that are cut back, in too few pages and with drafts."""
    chance, sent, cold_sent = random.Random(seed), [], []
    changes = {"chunk": chance.choice([20, 64]), "slots": 4, "speculation_rows": 5, "drafter": "auto"}
    core = local_core(model, sent, context=192, offloaded_bytes=offloaded, **changes)
    cold = local_core(model, cold_sent, context=192, chunk=192)
    params = messages.SamplingParams(
        logit_bias={40: 100, 41: 100}, temperature=3.0
    )  # so that drafts are often right
    texts, starts, running, ending, cached = [[]], [], {}, set(), 0
    while len(starts) < 25 or running:
        while len(starts) < 25 and len(running) < 6 and chance.random() < 0.5:
            tokens = chance.choice(texts[-4:])[: chance.choice([150, 150, chance.randrange(150)])]
            tokens = tokens + random_ids(chance.choice([0 if tokens else 1, 3, 25]), len(starts))
            turns = sorted(chance.randint(1, len(tokens)) for _ in range(chance.randrange(3)))
            starts.append(messages.Start(len(starts), tokens, 12, params, [], turns=turns))
            core.handle(starts[-1])
            running[starts[-1].request] = []
            texts.append(tokens)
        core.step()
        for message in drained(sent):
            if isinstance(message, messages.Token):
                running[message.request].append(message.token)
            elif isinstance(message, messages.Ended):
                start, tokens = starts[message.request], running.pop(message.request)
                cached += message.cached_tokens
                if message.state_hash:
                    expected = answer(cold, cold_sent, start)
                    assert (tokens[: start.max_tokens], message.state_hash) == expected
                    texts.append(start.tokens + expected[0])
        for request, tokens in running.items():
            if request not in ending and (len(tokens) == 12 or chance.random() < 0.05):
                kept = max(len(tokens) - chance.choice([0, 0, 3]), 0)
                core.handle(messages.End(request, kept, state_hash=kept > 0))
                ending.add(request)
                starts[request] = replace(starts[request], max_tokens=kept)
    assert (cached > 0) == (offloaded > 0)


def test_conversations_go_on_from_the_ends_of_their_answers(plain, model):
    """Only one of the three fits on the device, so the others are offloaded."""
    backend, cold, _ = plain
    with start(model, backend, job__slots=1) as engine:
        chats = [[first] for first in range(10, 13)]
        for turn in range(12):
            chat = chats[turn % 3]
            known = len(chat) - 1  # an answer's last token has no state yet
            chat += random_ids(3 * turn + 1, seed=turn)
            result = engine.generate(chat)
            assert result.usage.cached_tokens == known
            assert outcome(result) == outcome(cold.generate(chat))
            chat += result.tokens


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tiny_gguf, tmp_path_factory):
    """A client, the tokenizer, and an engine that never reuses a prefix."""
    path = tmp_path_factory.mktemp("thinking") / "model.gguf"
    rewrite(tiny_gguf("qwen4exp", "Q8_0"), path, {"tokenizer.chat_template": THINKING_TEMPLATE})
    topology = CPU_ALONE if request.param == "cpu" else on_device("cuda")
    overrides = settings(path, topology, model__context=1024)
    with serving(overrides) as client, Engine(overrides=overrides | {"prefill.parked": 0}) as cold:
        yield client, Tokenizer(GgufFile(path)), cold


def ask(server, messages):
    """The prompt's tokens and how many were cached, once the answer has proved the same as from cold."""
    client, tokenizer, cold = server
    reply = client.chat(messages, stream=False, max_tokens=12)
    expected = cold.generate(messages, max_tokens=12)
    said = reply.choices[0].message
    assert said.reasoning_content == expected.reasoning != ""
    return tokenizer.encode_chat(messages), reply.usage.prompt_tokens_details.cached_tokens


def test_a_turn_without_the_last_reasoning_resumes_at_the_message_boundary(server):
    client, tokenizer, _ = server
    tail = len(tokenizer.encode("assistant\n<think>\n"))
    messages, boundary = user("Which planet is the largest?"), 0
    for turn in range(3):
        rounds = client.engine.statistics().prompt.rounds
        tokens, cached = ask(server, messages)
        assert cached == boundary
        assert client.engine.statistics().prompt.rounds == rounds + 1  # the snapshot took no batch
        boundary = len(tokens) - tail
        messages = [*messages, {"role": "assistant", "content": f"Jupiter, {turn}."}, *user("Are you sure?")]


def test_reasoning_that_is_closed_at_its_budget_goes_on_as_from_cold(server):
    client, tokenizer, cold = server
    request = Request(messages=user("Why?"), reasoning_budget=5)
    options = {"max_tokens": 30, "ignore_eos": True, "state_hash": True}
    whole = client.engine.generate(request, **options)
    closed = whole.reasoning_tokens
    ids = tokenizer.encode_chat(request.messages) + whole.tokens[:closed]
    rest = cold.generate(ids, **options | {"max_tokens": 30 - closed})
    assert whole.text and (rest.tokens, rest.state_hash) == (whole.tokens[closed:], whole.state_hash)


def test_a_long_system_prompt_serves_the_next_conversation(server):
    system = [{"role": "system", "content": "Be brief, and quick. " * 10}]
    tokens, cached = ask(server, system + user("One."))
    assert cached == 0
    assert ask(server, system + user("Two."))[1] == tokens.index(server[1].token_named("<|im_start|>"), 1) + 1


def test_a_fork_is_saved_when_the_second_prompt_shows_it(server):
    asked = [ask(server, user(f"List the planets. Ticket {ticket}")) for ticket in "ABC"]
    fork = next(i for i, (a, b) in enumerate(zip(asked[0][0], asked[1][0], strict=True)) if a != b)
    assert max(asked[0][1], asked[1][1]) < 8 < fork == asked[2][1]


@pytest.mark.parametrize("slots", [1, 4])
def test_a_batch_reads_its_common_prefix_once(tiny_gguf, tmp_path, slots):
    """With room for two snapshots, the ends of its rows do not push the fork out."""
    model, tickets = tiny_gguf("qwen35moe", "Q8_0"), "ABCDEFGHIJKL"
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": f"List the planets. Ticket {t}"} for t in tickets])
    options = set_options(settings(model, job__slots=slots, prefill__parked="1MB"))
    done = strata("run", "--prompts", rows, *options, cwd=tmp_path)
    tokenizer = Tokenizer(GgufFile(model))
    fork = tokenizer.encode_chat(user("List the planets. Ticket A")).index(tokenizer.token_named("A"))
    cached = sorted(row["usage"]["cached_tokens"] for row in read_rows(done.stdout))
    assert cached == [0] + [fork] * (len(tickets) - 1)
