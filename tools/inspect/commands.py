"""`strata inspect`. Each command imports only the inspector that it runs."""

from pathlib import Path
from typing import Annotated

import typer

from strata.tools.options import SOURCE_HELP

app = typer.Typer(help="Look inside models, results and reports.", no_args_is_help=True)


@app.command("hashes")
def inspect_hashes(
    first: Annotated[Path, typer.Argument(help="Result rows.")],
    second: Annotated[Path | None, typer.Argument(help="Result rows to compare them with.")] = None,
) -> None:
    """List the state hashes of results, or show what differs first between two files."""
    from strata.tools.inspect.hashes import compare_hashes, show_hashes

    if second is None:
        show_hashes(first)
    elif not compare_hashes(first, second):
        raise typer.Exit(1)


@app.command("lookups")
def inspect_lookups(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    layer: Annotated[int | None, typer.Option(help="List every expert of this layer.")] = None,
) -> None:
    """Show lookups per layer and per expert, and the hit rate at other cache sizes."""
    from strata.tools.inspect.lookups import show_lookups

    show_lookups(report, layer)


@app.command("exchange")
def inspect_exchange(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    phase: Annotated[int | None, typer.Option(metavar="N", help="Show this phase alone.")] = None,
) -> None:
    """Replay a run's phases of transfers under each policy of the scheduler."""
    from strata.tools.inspect.exchange import show_exchange

    show_exchange(report, phase)


@app.command("timeline")
def inspect_timeline(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
) -> None:
    """Show what each worker and link did when, with late entry apart from work and transfers."""
    from strata.tools.inspect.timeline.command import show_timeline

    show_timeline(report, html, perfetto)


@app.command("model")
def inspect_model(source: Annotated[str, typer.Argument(help=SOURCE_HELP)]) -> None:
    """Show a model's shape, types and sizes."""
    from strata.tools.inspect.model import show_model

    show_model(source)


@app.command("tokens")
def inspect_tokens(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    text: Annotated[str, typer.Argument(help="The text to tokenize.")],
    chat: Annotated[bool, typer.Option("--chat", help="As a user message in the chat template.")] = False,
) -> None:
    """Show the tokens of a text."""
    from strata.tools.inspect.model import show_tokens

    show_tokens(source, text, chat)
