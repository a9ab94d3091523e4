"""The `strata` command: the table of its subcommands, and how errors end it.

A subcommand's options live in its own module. Only the module of the subcommand
that runs is imported, so `strata --help` is quick.
"""

import io
import sys
from pkgutil import resolve_name
from typing import Annotated

import typer

from strata.shm.errors import InputError, StrataError

# By name: the function or Typer app under strata.tools, and its line in `strata --help`.
COMMANDS = {
    "run": ("run:run", "Chat with a model, answer one prompt, or run a batch job."),
    "serve": ("serve:serve", "Serve OpenAI's and Anthropic's HTTP APIs."),
    "models": ("models:app", "List the models that Strata has fetched or converted, or remove them."),
    "doctor": ("doctor:doctor", "Check this machine, and say which of a model's files fit and how fast."),
    "init": ("init:init", "Probe this machine and write a config."),
    "score": ("run:score", "Print the perplexity of a text, as JSON."),
    "inspect": ("inspect.commands:app", "Look inside models, results and reports."),
    "bench": ("bench.commands:app", "Measure speeds."),
}


def build_app(chosen: str | None) -> typer.Typer:
    """Every subcommand but the chosen one is only a line of help."""
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name, (target, summary) in COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(lambda: None)
        elif isinstance(command := resolve_name(f"strata.tools.{target}"), typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"strata {version('strata-moe')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs mixture-of-experts language models that do not fit in GPU memory."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may hold what the locale lacks
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    try:
        build_app(chosen)(prog_name="strata")
    except StrataError as error:
        print(f"strata: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
