"""The server under many clients, of which some wait, stall or leave."""

import contextlib
import gc
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from running import settings, wait_until
from serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HI,
    MESSAGES,
    paused,
    serving,
    user,
)

from strata.pipeline.protocols.base import ApiRequest

CONTEXT, SLOTS, QUEUE = 8192, 4, 60


@pytest.fixture(scope="module")
def server(tiny_gguf):
    overrides = settings(tiny_gguf("granitemoe"), model__context=CONTEXT, job__slots=SLOTS, prefill__chunk=16)
    with serving(overrides, queue=QUEUE, ping_s=0.05) as server:
        yield server


def load(server):
    totals = server.engine.statistics()
    return totals.running, totals.waiting, totals.used_pages


def open_calls():
    gc.collect()
    return sum(ApiRequest in type(each).__mro__ for each in gc.get_objects())


def is_idle(server):
    return load(server) == (0, 0, 0) and server.metrics()["strata_open_requests",] == 0


def rows(server):
    totals = server.engine.statistics()
    return totals.prompt.rows + totals.decode.rows


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prompt", "decode"])
def test_work_stops_when_the_client_leaves(server, phase, stream):
    prompt = random.Random(stream).choices(range(3, 200), k=CONTEXT - 2) if phase == "prompt" else [5]
    before = rows(server)
    body = {"prompt": prompt, "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
    with contextlib.closing(server.send(COMPLETIONS, body)):
        assert wait_until(lambda: rows(server) > before + 1, 30)
    assert wait_until(lambda: is_idle(server), 30)
    assert rows(server) - before < CONTEXT // 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_is_never_served(server, stream):
    with contextlib.ExitStack() as running:
        for _ in range(SLOTS):
            running.callback(server.send(CHAT, ENDLESS).close)
        assert wait_until(lambda: load(server)[0] == SLOTS, 30)
        with contextlib.closing(server.send(MESSAGES, HI | {"stream": stream})):
            assert wait_until(lambda: load(server)[1] == 1, 30)
        assert wait_until(lambda: load(server)[:2] == (SLOTS, 0), 30)
    assert wait_until(lambda: is_idle(server), 30)


def test_64_clients_of_which_some_leave(server):
    expected = {n: server.engine.generate(f"question {n}", max_tokens=12).text for n in range(64) if n % 3}
    calls_before = open_calls()

    def visit(n):
        messages, stream = user(f"question {n}"), bool(n % 2)
        if n not in expected:
            with contextlib.closing(server.send(CHAT, ENDLESS | {"stream": stream})) as connection:
                return stream and connection.getresponse().read(random.Random(n).randrange(2000))
        if n % 3 == 1:
            return server.chat(messages, stream, max_tokens=12).choices[0].message.content
        return "".join(block.text for block in server.message(messages, stream, 12).content)

    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(visit, range(64)))
    assert {n: answers[n] for n in expected} == expected
    assert wait_until(lambda: is_idle(server), 30)
    assert wait_until(lambda: open_calls() <= calls_before and not server.engine._supervisor._pending, 30)


def test_a_full_queue_gets_429_while_health_stays_good(server):
    with contextlib.ExitStack() as waiting, paused(server.engine):
        for _ in range(SLOTS + QUEUE):
            connection = waiting.enter_context(
                contextlib.closing(server.send(CHAT, ENDLESS | {"stream": True}))
            )
            waiting.enter_context(connection.getresponse())
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat(user("hi"), False)
        assert refusal.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.RateLimitError):
            server.message(user("hi"), True)
        assert server.fetch("/health") == (200, {"ok": True, "error": None})
    assert wait_until(lambda: is_idle(server), 30)
    assert server.fetch(CHAT, HI)[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "end"),
    [(CHAT, HI, "[DONE]"), (MESSAGES, HI, "message_stop"), (COMPLETIONS, {"prompt": "hi"}, "[DONE]")],
)
def test_a_silent_stream_gets_pings(server, path, body, end):
    with paused(server.engine):
        connection = server.send(path, body | {"stream": True})
        response, pings = connection.getresponse(), 0
        while pings < 2:
            line = response.readline()
            assert line
            pings += line == b": ping\n"
    assert end in response.read().decode()
    connection.close()


def test_metrics_count_requests_and_tokens(server):
    before = server.metrics()
    usage = server.fetch(CHAT, HI)[1]["usage"]
    server.fetch(CHAT, {})
    grown = {key: value - before.get(key, 0) for key, value in server.metrics().items()}
    assert grown["strata_requests_total", CHAT, "200"] == grown["strata_requests_total", CHAT, "400"] == 1
    assert grown["strata_tokens_total", "prompt"] == usage["prompt_tokens"]
    assert grown["strata_tokens_total", "completion"] == usage["completion_tokens"]
    assert grown["strata_first_token_seconds_count",] == 1
    assert sum(value for key, value in grown.items() if key[0] == "strata_expert_lookups_total") > 0
    assert server.metrics()["strata_healthy",] == 1
    assert server.metrics()["strata_disk_read_bytes_total", "background"] > 0


def test_a_client_that_sends_too_little_loses_its_connection(tiny_gguf):
    with serving(settings(tiny_gguf("granitemoe")), patience_s=0.1, idle_s=0.5) as server:
        assert server.fetch(CHAT, b"{", {"Content-Length": "100"})[0] == 408
        assert is_idle(server)
        for sent in (b"", b"POST /v1/messages HTTP/1.1\r\nHost: local"):
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
                connection.sendall(sent)
                assert connection.recv(1) == b""
