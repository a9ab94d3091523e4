"""The server as a process that others use: its limits, its guards, and clients that leave."""

import contextlib
import functools
import gc
import json
import math
import random
import re
import signal
import socket
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from running import STRATA, is_gone, set_options, settings, started, strata, wait_until, workers_of
from serving import CHAT, COMPLETIONS, MESSAGES, OPENAI_TOOLS, RESPONSES, Client, paused, serving, user
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from strata.pipeline import InputError
from strata.pipeline.protocols.base import ApiRequest
from strata.pipeline.server.guard import Guard
from strata.pipeline.server.settings import Settings
from strata.tools.serve import serve

CONTEXT, SLOTS, QUEUE, MAX_BODY = 8192, 4, 60, 1 << 20
HI = {"messages": user("hi"), "max_tokens": 2}
ENDLESS = {"messages": user("hi"), "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("granitemoe")


@pytest.fixture(scope="module")
def server(model):
    overrides = settings(model, model__context=CONTEXT, job__slots=SLOTS, prefill__chunk=16)
    options = {"queue": QUEUE, "max_body_bytes": MAX_BODY, "ping_s": 0.05, "allowed_hosts": ("Proxy.test",)}
    with serving(overrides, **options) as server:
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


IMAGE = user([{"type": "image_url", "image_url": {"url": "data:,"}}])


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, b"{oops", "not JSON"),
        (CHAT, b'{"messages": "\xff"}', "not JSON"),
        (CHAT, b"[]", "JSON object"),
        (CHAT, b"[" * 100_000, "not JSON"),
        (CHAT, b'{"metadata": ' + b"[" * 200 + b"]" * 200 + b"}", "100 levels"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "pilot", "content": "hi"}]}, r"messages\[0\].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, b"[" + b"0," * 500_000 + b"0]", "500000 JSON values"),
        (CHAT, HI | {"n": 1000}, "n: .*256"),
        (CHAT, HI | {"grammar": "root ::= [a-z]"}, "grammar"),
        (CHAT, HI | {"mirostat": 2}, "mirostat other than 0"),
        (CHAT, HI | {"temperature": -1}, "temperature"),
        (CHAT, HI | {"max_tokens": 10**30}, "max_tokens"),
        (CHAT, HI | {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, HI | {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, HI | {"logit_bias": {"300": 1}}, "outside the vocabulary"),
        (CHAT, HI | {"stop": ["a"] * 65}, "64 stop strings"),
        (CHAT, HI | {"chat_template_kwargs": {"messages": []}}, "cannot be set"),
        (CHAT, HI | {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, ENDLESS | {"response_format": {"type": "json_object"}}, "ignore_eos"),
        (CHAT, HI | {"tools": OPENAI_TOOLS}, "no known form of tool call"),
        (CHAT, HI | {"tools": OPENAI_TOOLS * 2}, "two tools"),
        (CHAT, HI | {"tool_choice": "required"}, "no tools"),
        (CHAT, HI | {"tool_choice": OPENAI_TOOLS[0]}, "not in tools"),
        (COMPLETIONS, {"prompt": "hi", "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": "hi", "suffix": "!"}, "suffix"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 200}, "limit is 256"),
        (COMPLETIONS, {"prompt": ["a", [9999]]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": user("hi")}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (MESSAGES, {"messages": user("hi")}, "max_tokens is required"),
        (MESSAGES, HI | {"messages": user([{"type": "image"}])}, "image"),
        (MESSAGES, HI | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        (MESSAGES, HI | {"container": "c"}, "container"),
        (RESPONSES, {}, "input"),
        (RESPONSES, {"input": "hi", "background": True}, "background"),
        (RESPONSES, {"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        (RESPONSES, {"input": "hi", "previous_response_id": "resp_0"}, "not found"),
        (RESPONSES, {"input": "hi", "tool_choice": {"type": "web_search"}}, "web_search"),
        (COMPLETIONS, {"prompt": "x" * 8000, "n": 64, "echo": True, "logprobs": 20}, "log-probabilities"),
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": "x" * 600_000, "with_pieces": True}, "up to 524288 bytes"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_its_cause(server, path, body, words):
    status, reply = server.fetch(path, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(words, reply["error"]["message"])


def test_parameters_that_change_nothing_are_accepted(server, capsys):
    extra = {"n": 1, "user": "u", "store": False, "tools": None, "audio": None, "model": "gpt", "mirostat": 0}
    extra |= {"top_k": -1, "seed": -1, "cache_prompt": True, "reasoning_effort": "high", "newer_field": {}}
    with_bom = b"\xef\xbb\xbf" + json.dumps(HI | extra).encode()
    plain, *others = (server.fetch(CHAT, body)[1]["choices"] for body in (HI, HI | extra, with_bom))
    assert others == [plain, plain]
    assert re.findall(r"unknown parameter (.*)", capsys.readouterr().err) == ["'newer_field'"]


def test_llama_servers_and_vllms_values(server):
    def complete(**options):
        return server.fetch(COMPLETIONS, {"prompt": [*range(3, 200)], "ignore_eos": True} | options)[1]

    penalized = complete(repeat_penalty=50)["choices"]
    assert penalized == complete(repetition_penalty=50)["choices"] != complete()["choices"]
    assert complete(seed=-1, temperature=1)["seed"] != complete(seed=-1, temperature=1)["seed"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_samples_has_the_bits_of_a_lone_request_with_its_seed(server, stream):
    question = user(f"Say something, {stream}. " * 20)
    options = {"temperature": 1, "max_tokens": 6, "logprobs": True}
    before = server.engine.statistics().prompt.rows
    reply = server.chat(question, stream, n=3, **options)
    assert server.engine.statistics().prompt.rows - before < 1.5 * reply.usage.prompt_tokens
    assert len({choice.message.content for choice in reply.choices}) == 3
    seed = reply.seed
    lone = [server.chat(question, False, seed=seed + index, **options) for index in range(3)]
    for choice, alone in zip(reply.choices, lone, strict=True):
        assert choice.message.content == alone.choices[0].message.content
        assert choice.logprobs.content == alone.choices[0].logprobs.content
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in lone)
    assert reply.usage.prompt_tokens == lone[0].usage.prompt_tokens


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_reported_seed_repeats_the_answer(server, path):
    body = {"temperature": 1} | (HI if path == MESSAGES else {"input": "hi", "max_output_tokens": 4})
    first = server.fetch(path, body)[1]
    again = server.fetch(path, body | {"seed": first["seed"]})[1]
    blocks = [each.get("content") or each["output"][0]["content"] for each in (first, again)]
    assert blocks[0] == blocks[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_list_of_prompts_gives_their_choices_in_order(server):
    def texts(prompt, **options):
        reply = server.openai.completions.create(model="any", prompt=prompt, temperature=1, seed=7, **options)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    assert texts(["one", "two"], n=2) == texts("one", n=2) + texts("two", n=2)
    assert texts([[5, 6], [7]]) == texts([5, 6]) + texts([7])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_echo_agrees_with_score(server):
    text = "Grüße from the harness, twice over."
    tokens = server.fetch("/tokenize", {"prompt": text})[1]["tokens"]
    create = functools.partial(server.lenient_openai.completions.create, model="any", echo=True)
    (choice,) = create(prompt=text, max_tokens=0, logprobs=0).choices
    first, *logprobs = choice.logprobs.token_logprobs
    assert (choice.text, first, len(logprobs)) == (text, None, len(tokens) - 1)
    assert math.exp(-statistics.fmean(logprobs)) == pytest.approx(server.engine.score(text).perplexity, 1e-9)

    options = {"prompt": [tokens], "max_tokens": 1, "logprobs": 1}  # as lm-evaluation-harness asks
    (choice,) = create(**options).choices
    assert choice.logprobs.token_logprobs[1:-1] == logprobs and choice.text.startswith(text)
    logits = server.engine.logits(tokens).astype(float)
    best = logits.max(1) - np.logaddexp.reduce(logits, 1)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(best, abs=1e-4)

    chunks = [chunk.choices[0] for chunk in create(stream=True, **options)]
    streamed = [value for chunk in chunks if chunk.logprobs for value in chunk.logprobs.token_logprobs]
    assert (streamed, "".join(chunk.text for chunk in chunks)) == (
        choice.logprobs.token_logprobs,
        choice.text,
    )
    assert (
        create(prompt=tokens, max_tokens=1).choices[0].text
        == create(prompt=text, max_tokens=1).choices[0].text
    )


def test_tokenize_and_detokenize(server):
    text = "5 €<|im_end|>"
    tokens = server.fetch("/tokenize", {"content": text})[1]["tokens"]
    assert server.fetch("/detokenize", {"tokens": tokens})[1] == {"content": text, "prompt": text}
    pieces = server.fetch("/tokenize", {"content": text, "with_pieces": True})[1]["tokens"]
    assert pieces[-1] == {"id": tokens[-1], "piece": "<|im_end|>"} and pieces[-2]["piece"] == [0xAC]
    assert server.fetch("/tokenize", {"content": text, "parse_special": False})[1]["count"] > len(tokens)
    assert server.fetch("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    counted = server.fetch("/tokenize", {"messages": user("hi")})[1]["count"]
    assert counted == server.fetch(CHAT, HI)[1]["usage"]["prompt_tokens"]


def test_a_large_body_gets_413_with_or_without_its_length(server):
    for body in (b" " * (MAX_BODY + 1), iter([b" " * MAX_BODY, b" "])):
        status, reply = server.fetch(MESSAGES, body)
        assert (status, reply["error"]["type"]) == (413, "request_too_large")


def test_other_paths_and_methods_get_json_errors(server):
    assert [server.fetch(path)[0] for path in ("/v1/embeddings", CHAT)] == [404, 405]
    assert server.fetch(MESSAGES)[1]["type"] == "error"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "proxy.test", "Origin": "https://proxy.test"}, 200),
        ({"Host": "foreign.test"}, 403),
        ({"Host": "127.0.0.1.foreign.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://localhost.foreign.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, headers, status):
    assert server.fetch(CHAT, HI, headers)[0] == server.fetch("/v1/models", None, headers)[0] == status


def test_beyond_loopback_any_host_is_served_but_no_foreign_page():
    guard = Guard(None, Settings(host="0.0.0.0", no_api_key=True))
    assert guard._foreign_request(Headers({"host": "gpu.test"})) is None
    assert (
        guard._foreign_request(Headers({"host": "gpu.test", "origin": "http://foreign.test"})).status == 403
    )


def test_allowed_origins_get_cors_headers_even_without_the_key():
    app = Guard(PlainTextResponse("ok"), Settings(api_key="sesame", allowed_hosts=("ui.test",)))
    client = TestClient(app, "http://localhost")
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin in ("http://localhost:3000", "https://ui.test"):
        preflight = client.options(CHAT, headers={"Origin": origin, **asks})
        refused = client.post(CHAT, headers={"Origin": origin})
        served = client.post(CHAT, headers={"Origin": origin, "x-api-key": "sesame"})
        assert [each.status_code for each in (preflight, refused, served)] == [200, 401, 200]
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        assert {each.headers["access-control-allow-origin"] for each in (preflight, refused, served)} == {
            origin
        }
    foreign = client.options(CHAT, headers={"Origin": "https://foreign.test", **asks})
    assert foreign.status_code == 403 and "access-control-allow-origin" not in foreign.headers


def test_a_client_that_sends_too_little_loses_its_connection(model):
    with serving(settings(model), patience_s=0.1, idle_s=0.5) as server:
        assert server.fetch(CHAT, b"{", {"Content-Length": "100"})[0] == 408
        assert is_idle(server)
        for sent in (b"", b"POST /v1/messages HTTP/1.1\r\nHost: local"):
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
                connection.sendall(sent)
                assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"host": "0.0.0.0"}, "--no-api-key"),
        ({"api_key": ""}, "not empty"),
        ({"api_key_file": Path("absent")}, "cannot read absent"),
        ({}, "Address already in use"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match=words):
        serve(port=taken.getsockname()[1], **flags)


@contextlib.contextmanager
def command(model, folder, *flags, descriptors=1024):
    options = set_options(settings(model, model__context=CONTEXT))
    limited = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"]
    with started([*limited, STRATA, "serve", "--port", 0, *options, *flags], folder) as process:
        port = next(
            found[1] for line in process.stderr if (found := re.search(r"http://127.0.0.1:(\d+)", line))
        )
        yield process, int(port)


def test_the_command_wants_its_key_and_ends_cleanly(model, tmp_path):
    (tmp_path / "key").write_text("sesame\r\n")
    with command(model, tmp_path, "--api-key-file", "key") as (process, port):
        stranger, friend = Client(port, "barley"), Client(port, "sesame")
        with pytest.raises(openai.AuthenticationError):
            stranger.chat(user("hi"), False)
        with pytest.raises(anthropic.AuthenticationError):
            stranger.message(user("hi"), False)
        assert [stranger.fetch(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert friend.message(user("hi"), False, 2).usage.output_tokens == 2

        workers = workers_of(process.pid).values()
        chunks = friend.openai.chat.completions.create(
            model="any", messages=user("hi"), stream=True, extra_body={"ignore_eos": True}
        )
        key = {"x-api-key": "sesame"}
        unfinished = friend.send(CHAT, b"{", {"Content-Length": "100", **key})
        assert wait_until(lambda: "open_requests 2" in friend.fetch("/metrics", None, key)[1], 30)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="closed"):
            list(chunks)
        assert process.wait(30) == 0 and all(map(is_gone, workers))
        unfinished.close()
        log = process.stderr.read()
        assert "Traceback" not in log
        assert re.search(
            r"messages 200 .*cached\) at [\d,.]+ tokens/s, 2 generated.*hit rate.*drafts accepted", log
        )


def test_a_dead_worker_fails_open_requests_by_name_and_ends_the_server(model, tmp_path):
    with command(model, tmp_path) as (process, port):
        client = Client(port)
        whole = client.send(CHAT, ENDLESS)
        streamed = client.send(CHAT, ENDLESS | {"stream": True}).getresponse()
        workers_of(process.pid)["primary"].kill()
        assert "primary" in streamed.read().decode().strip().rpartition("data: ")[2]
        assert whole.getresponse().status == 503
        assert process.wait(30) == 1
        log = process.stderr.read()
        assert "primary" in log.splitlines()[-1] and "Traceback" not in log


def test_idle_connections_give_way_when_descriptors_run_out(model, tmp_path):
    with command(model, tmp_path, descriptors=256) as (process, port), contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert Client(port).fetch(CHAT, HI)[0] == 200
        process.terminate()
        assert process.wait(30) == 0 and len(process.stderr.readlines()) < 5


def test_the_benchmark_reports_both_sides(model, tmp_path):
    done = strata(
        "bench", "server", model, "--decode=4", "--repeats=3", "--clients=2", "--set=device=[]", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Engine +[\d,.]+.*Server +[\d,.]+.*costs -?[\d.]+%", done.stdout, re.DOTALL)
