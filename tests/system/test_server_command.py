"""`strata serve` as a process: its flags, its key and how it ends."""

import contextlib
import re
import signal
import socket
from pathlib import Path

import anthropic
import openai
import pytest
from running import STRATA, is_gone, set_options, settings, started, strata, wait_until, workers_of
from serving import (
    CHAT,
    ENDLESS,
    HI,
    Client,
    user,
)

from strata.pipeline import InputError
from strata.tools.serve import serve


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("granitemoe")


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
    options = set_options(settings(model, model__context=8192))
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
