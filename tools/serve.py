"""`strata serve`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from strata.shm.errors import InputError, StrataError
from strata.tools.options import ConfigOption, ModelArgument, SetOption, load_config


def serve(
    model: ModelArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Clients must send this key.")] = None,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, but hidden from the list of processes.")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve any address without a key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Accept this name in Host and Origin; repeatable."),
    ] = None,
    max_body: Annotated[int, typer.Option(min=1, metavar="MIB", help="The largest body, in MiB.")] = 16,
    queue: Annotated[int, typer.Option(min=0, metavar="N", help="Requests that may wait for a slot.")] = 128,
    ping: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="Between a stream's pings.")] = 10,
    explain_cache: Annotated[
        bool,
        typer.Option("--explain-cache", help="Log where each prompt leaves the recent ones, with quotes."),
    ] = False,
) -> None:
    """Serve OpenAI's and Anthropic's HTTP APIs."""
    from strata.pipeline import Engine
    from strata.pipeline.display import say
    from strata.pipeline.protocols.base import model_name
    from strata.pipeline.server.app import Server
    from strata.pipeline.server.settings import Settings, listen, url_of

    if api_key is not None and api_key_file:
        raise InputError("give only one of --api-key and --api-key-file")
    settings = Settings(
        host=host,
        port=port,
        api_key=_read_key(api_key_file) if api_key_file else api_key,
        no_api_key=no_api_key,
        allowed_hosts=tuple(allow_host or ()),
        max_body_bytes=max_body << 20,
        queue=queue,
        ping_s=ping,
        explain_cache=explain_cache,
    )
    loaded = load_config(model, config, overrides)
    with listen(settings) as listener, Engine(loaded) as engine:
        server = Server(engine, settings)
        # uvicorn raises the signal again once it has stopped. Here, a stop on request is a normal end.
        signal.signal(signal.SIGTERM, server.handle_exit)
        say(engine.health().description)
        if limit := loaded.sampling.max_tokens:
            say(f"sampling.max_tokens = {limit} applies only to /v1/completions; a chat sets its own limit")
        say(f"serving {model_name(loaded)} at {url_of(listener)}")
        server.run([listener])
    if server.failure:
        raise StrataError(server.failure)


def _read_key(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
