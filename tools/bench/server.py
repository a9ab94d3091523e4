"""`strata bench server`: what the HTTP server costs in decode speed."""

import json
import select
import socket
import statistics
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strata.shm.errors import StrataError

if TYPE_CHECKING:
    from strata.pipeline import Engine


def server(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    decode: Annotated[int, typer.Option(min=2, help="Tokens in each answer.")] = 64,
    clients: Annotated[int, typer.Option(min=1, max=64, help="Answers at once.")] = 1,
    repeats: Annotated[int, typer.Option(min=3, help="Timed rounds, after one to warm up.")] = 25,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time the same answers from Engine.submit and as streamed chat completions, in turns."""
    from strata.pipeline import Engine
    from strata.pipeline.config import parse_override
    from strata.pipeline.server.app import Server
    from strata.pipeline.server.settings import Settings, listen
    from strata.tools.tables import print_table

    # Drafts depend on measured times, so they would give the two sides different work.
    config = {"model.source": model, "speculation.drafter": "none"} | dict(
        map(parse_override, overrides or [])
    )
    settings = Settings(port=0, logs_requests=False)
    with listen(settings) as listener, Engine(overrides=config) as engine:
        http, port = Server(engine, settings), listener.getsockname()[1]
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        sides: dict[str, Callable[[], None]] = {
            "Engine": lambda: _generate(engine, decode, clients),
            "Server": lambda: _stream(port, decode, clients),
        }
        try:
            rates, busy_ms = _take_turns(sides, clients * decode, repeats)
        finally:
            http.should_exit = True
            thread.join()
        print(f"{model}: {engine.health().description}; {engine.machine.cpu}\n")

    rows = [
        [name, *(f"{pick(each):,.1f}" for pick in (statistics.median, min, max)), f"{busy_ms[name]:.2f}"]
        for name, each in rates.items()
    ]
    title = f"Tokens per second in {repeats} rounds of {clients} x {decode} tokens"
    print_table(["", "median", "lowest", "highest", "caller's CPU ms a token"], rows, title)
    costs = [1 - served / alone for alone, served in zip(rates["Engine"], rates["Server"], strict=True)]
    low, middle, high = statistics.quantiles(costs)
    print(f"The server costs {middle:.1%} (the median of the rounds; quartiles {low:.1%} and {high:.1%}).")


def _take_turns(
    sides: dict[str, Callable[[], None]], tokens: int, repeats: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each round's speed; and this process's CPU time per token, which a noisy machine disturbs less."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    busy_ms = dict.fromkeys(sides, 0.0)
    for side in sides.values():
        side()
    for turn in range(repeats):
        for name in sorted(sides, reverse=bool(turn % 2)):
            began, busy = time.perf_counter(), time.process_time()
            sides[name]()
            rates[name].append(tokens / (time.perf_counter() - began))
            busy_ms[name] += 1000 * (time.process_time() - busy) / (tokens * repeats)
    return rates, busy_ms


def _request(client: int, tokens: int) -> dict[str, Any]:
    """Equal answers would share all their experts while they keep in step, so each has its own seed."""
    messages = [{"role": "user", "content": "Write a long story."}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 1, "seed": client}


def _generate(engine: "Engine", tokens: int, clients: int) -> None:
    requests = [_request(client, tokens) for client in range(clients)]
    for future in [engine.submit(request.pop("messages"), **request) for request in requests]:
        future.result()


def _stream(port: int, tokens: int, clients: int) -> None:
    """One thread reads every event as it comes. It runs on the same cores, so its cost counts too."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    replies: dict[socket.socket, bytearray] = {}
    for client in range(clients):
        body = json.dumps(_request(client, tokens) | streamed)
        headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        replies[connection] = bytearray()
    while replies:
        for connection in select.select(list(replies), [], [])[0]:
            replies[connection] += (data := connection.recv(1 << 16))
            if not data:
                connection.close()
                if b'"completion_tokens":%d,' % tokens not in (reply := replies.pop(connection)):
                    ending = reply[-300:].decode(errors="replace")
                    raise StrataError(f"the server did not give {tokens} tokens: {ending}")
