"""`strata bench server`: what the HTTP server costs in decode speed."""

import json
import statistics
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from strata.shm.errors import StrataError

if TYPE_CHECKING:
    from strata.pipeline import Engine

_MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
_TIMEOUT_S = 600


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
    from strata.tools.serve import require_serve_extra

    require_serve_extra()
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


def _generate(engine: "Engine", tokens: int, clients: int) -> None:
    for future in [engine.submit(_MESSAGES, max_tokens=tokens, ignore_eos=True) for _ in range(clients)]:
        future.result()


def _stream(port: int, tokens: int, clients: int) -> None:
    """The clients read each event as it comes, on the same cores, so their cost counts too."""
    from concurrent.futures import ThreadPoolExecutor
    from http.client import HTTPConnection

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": _MESSAGES, "max_tokens": tokens, "ignore_eos": True, **streamed})

    def read(_: int) -> None:
        connection = HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_S)
        connection.request("POST", "/v1/chat/completions", body)
        text = connection.getresponse().read()
        connection.close()
        if b'"completion_tokens":%d,' % tokens not in text:
            raise StrataError(
                f"the server did not give {tokens} tokens: {text[-300:].decode(errors='replace')}"
            )

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(read, range(clients)))
