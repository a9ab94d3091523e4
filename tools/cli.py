"""The `strata` command. Each command imports its work late, so that --help is quick."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata.shm.errors import InputError, StrataError
from strata.tools.bench.commands import app as bench_app
from strata.tools.serve import serve

if TYPE_CHECKING:
    from strata.pipeline import Config

DEFAULT_CONFIG = Path("strata.toml")
DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SOURCE_HELP = "A .gguf file, a folder or a hub id, with an optional :quant."

app = typer.Typer(
    help="Runs mixture-of-experts language models that do not fit in GPU memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
inspect_app = typer.Typer(help="Look inside models, results and reports.", no_args_is_help=True)
app.add_typer(inspect_app, name="inspect")
app.add_typer(bench_app, name="bench")

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: strata.toml, if it is here.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config.")
]


@app.command()
def init(
    model: Annotated[str, typer.Argument(help=_SOURCE_HELP)] = DEFAULT_MODEL,
    config: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = DEFAULT_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Probe this machine and write a config."""
    from strata.tools.init import write_config

    write_config(config, model, force)


@app.command()
def run(
    config: ConfigOption = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this one message.")] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Answer this JSONL, JSON, CSV or text file, or folder; - is standard input."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Chat, even if the config has a job.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append result rows here, resuming the job.")
    ] = None,
    overrides: SetOption = None,
    stats: Annotated[bool, typer.Option("--stats", help="Show speeds, timings and lookups.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JSON report here.")] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run the job on a Ray cluster: auto, local or HOST:PORT."),
    ] = None,
    actors: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Engines on that cluster. Default: one a GPU, else one a node."
        ),
    ] = None,
) -> None:
    """Run the config's [job], or one prompt. With neither, chat in the terminal."""
    from strata.tools import run as run_model

    if (prompt is not None) + (prompts is not None) + chat > 1:
        raise InputError("give only one of --prompt, --prompts and --chat")
    loaded = _load_config(config, overrides)
    extras = run_model.Extras(stats, report)
    rows = None if chat or prompt is not None else prompts or loaded.job.prompts
    if actors and ray is None:
        raise InputError("--actors needs --ray")
    if ray is not None and not (ray and rows):
        raise InputError("--ray needs an address, and --prompts or job.prompts")
    if prompt is not None:
        failed_rows = run_model.answer_prompt(loaded, prompt, output, extras)
    elif rows:
        results = output or loaded.job.output
        cluster = run_model.Ray(ray, actors) if ray else None
        failed_rows = run_model.answer_rows(
            loaded, Path(rows), Path(results) if results else None, extras, cluster
        )
    elif output:
        raise InputError("--output needs --prompt, --prompts or job.prompts")
    else:
        run_model.chat(loaded, extras)
        failed_rows = 0
    raise typer.Exit(1 if failed_rows else 0)


app.command()(serve)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="UTF-8 text.")],
    config: ConfigOption = None,
    overrides: SetOption = None,
    stats: Annotated[bool, typer.Option("--stats", help="Show speeds, timings and lookups.")] = False,
) -> None:
    """Print the perplexity of a text, as JSON."""
    from strata.tools import run as run_model

    run_model.score_file(_load_config(config, overrides), file, run_model.Extras(stats))


@inspect_app.command("hashes")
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


@inspect_app.command("lookups")
def inspect_lookups(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    layer: Annotated[int | None, typer.Option(help="List every expert of this layer.")] = None,
) -> None:
    """Show lookups per layer and per expert, and the hit rate at other cache sizes."""
    from strata.tools.inspect.lookups import show_lookups

    show_lookups(report, layer)


@inspect_app.command("exchange")
def inspect_exchange(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    phase: Annotated[int | None, typer.Option(metavar="N", help="Show this phase alone.")] = None,
) -> None:
    """Replay a run's phases of transfers under each policy of the scheduler."""
    from strata.tools.inspect.exchange import show_exchange

    show_exchange(report, phase)


@inspect_app.command("timeline")
def inspect_timeline(
    report: Annotated[Path, typer.Argument(help="A file from `strata run --report`.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
) -> None:
    """Show what each worker and link did when, with late entry apart from work and transfers."""
    from strata.tools.inspect.timeline.command import show_timeline

    show_timeline(report, html, perfetto)


@inspect_app.command("model")
def inspect_model(source: Annotated[str, typer.Argument(help=_SOURCE_HELP)]) -> None:
    """Show a model's shape, types and sizes."""
    from strata.tools.inspect.model import show_model

    show_model(source)


@inspect_app.command("tokens")
def inspect_tokens(
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    text: Annotated[str, typer.Argument(help="The text to tokenize.")],
    chat: Annotated[bool, typer.Option("--chat", help="As a user message in the chat template.")] = False,
) -> None:
    """Show the tokens of a text."""
    from strata.tools.inspect.model import show_tokens

    show_tokens(source, text, chat)


def _load_config(path: Path | None, assignments: list[str] | None) -> "Config":
    from strata.pipeline.config import Config, parse_override

    if path is None and DEFAULT_CONFIG.exists():
        path = DEFAULT_CONFIG
    return Config.load(path, dict(map(parse_override, assignments or [])))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may hold what the locale lacks
    try:
        app(prog_name="strata")
    except StrataError as error:
        print(f"strata: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
