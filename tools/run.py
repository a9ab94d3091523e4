"""`strata run` and `strata score`. Each checks its files before the model loads."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from strata.pipeline import Config, Engine, InputError
from strata.pipeline.batch import cluster
from strata.pipeline.batch.inputs.sources import Source, one_prompt, open_source
from strata.pipeline.batch.inputs.text import decoded
from strata.pipeline.batch.job import Job, Runner, Summary, open_job
from strata.pipeline.batch.keys import to_request
from strata.pipeline.batch.records import Record
from strata.pipeline.batch.rows import RowMaker
from strata.pipeline.batch.task import Task
from strata.pipeline.display import say
from strata.pipeline.recording import RecordingEngine
from strata.tools.chat import converse, print_answer
from strata.tools.options import ConfigOption, ModelArgument, SetOption, StatsOption, load_config
from strata.tools.piped import piped_text
from strata.tools.report import write_report
from strata.tools.statistics import show_statistics


def run(
    model: ModelArgument = None,
    config: ConfigOption = None,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Answer this one message, with any text that is piped in."),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Answer each record of a CSV, xlsx, Parquet, JSON or text file, or each file of a folder. "
            "- is standard input.",
        ),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT|FILE", help='Jinja that makes a prompt of a record: "Classify: {{ body }}".'
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT|FILE", help="The system message of every prompt.")
    ] = None,
    schema: Annotated[
        str | None, typer.Option(metavar="JSON|FILE", help="A JSON schema that every answer follows.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Try the first N records. The full job keeps them.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv, .tsv, .xlsx or .parquet table, or else JSON Lines. The same command resumes it.",
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Chat, even if the config has a job.")] = False,
    overrides: SetOption = None,
    stats: StatsOption = False,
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
    """Run a batch job or one prompt. With neither, chat in the terminal."""
    if (prompt is not None) + (prompts is not None) + chat > 1:
        raise InputError("give only one of --prompt, --prompts and --chat")
    flags = {"template": template, "system": system, "schema": schema, "limit": limit}
    job_keys = {f"job.{key}": value for key, value in flags.items() if value is not None}
    try:
        f"{prompt}{template}{system}{schema}".encode()
    except UnicodeEncodeError:
        raise InputError("the text of an option is not UTF-8; check the terminal's locale") from None
    loaded = Config.load(load_config(model, config, overrides), job_keys)
    extras = Extras(stats, report)
    rows = None if chat or prompt is not None else prompts or loaded.job.prompts
    if actors and ray is None:
        raise InputError("--actors needs --ray")
    if ray is not None and not (ray and rows):
        raise InputError("--ray needs an address, and --prompts or job.prompts")
    if not rows and (template or limit):
        raise InputError("--template and --limit need --prompts or job.prompts")
    if prompt is not None:
        failed_rows = answer_prompt(loaded, prompt, output, extras)
    elif rows:
        results = output or loaded.job.output
        on_ray = Ray(ray, actors) if ray else None
        failed_rows = answer_rows(loaded, Path(rows), Path(results) if results else None, extras, on_ray)
    elif output or schema:
        raise InputError("each of --schema and --output needs --prompt, --prompts or job.prompts")
    else:
        open_chat(loaded, extras)
        failed_rows = 0
    raise typer.Exit(1 if failed_rows else 0)


def score(
    file: Annotated[Path, typer.Argument(help="UTF-8 text.")],
    config: ConfigOption = None,
    overrides: SetOption = None,
    stats: StatsOption = False,
) -> None:
    """Print the perplexity of a text, as JSON."""
    score_file(load_config(None, config, overrides), file, Extras(stats))


@dataclass(frozen=True)
class Extras:
    """What to show after the answers."""

    stats: bool = False
    report: Path | None = None

    def check(self, *taken: Path | None) -> None:
        if self.report is None:
            return
        if self.report.is_dir() or not os.access(self.report.parent, os.W_OK):
            raise InputError(f"cannot write the report to {self.report}")
        if os.path.realpath(self.report) in [os.path.realpath(path) for path in taken if path]:
            raise InputError(f"the report would replace {self.report}, which this run also uses")


@dataclass(frozen=True)
class Ray:
    address: str
    actors: int | None


def answer_prompt(config: Config, prompt: str, output: Path | None, extras: Extras) -> int:
    """Returns the number of rows that failed."""
    if piped := piped_text().rstrip():
        say(f"the prompt goes on with {len(piped):,} characters from standard input")
        prompt = f"{prompt}\n\n{piped}" if prompt else piped
    if not prompt:
        raise InputError("the prompt is empty")
    extras.check(output)
    config = Config.load(_with_one_slot(config), {"job.template": None})
    if output or config.job.n > 1 or config.job.tools:  # only result rows can hold samples and calls
        return _run_job(config, one_prompt(prompt), output, extras, None)
    (row,) = RowMaker(Task.load(config.job)).rows(1, Record(1, {"prompt": prompt}))
    with _engine(config, extras) as engine:
        print_answer(engine.stream(to_request(row.prompt, row.options, date.today())))
    return 0


def answer_rows(config: Config, prompts: Path, output: Path | None, extras: Extras, ray: Ray | None) -> int:
    """Returns the number of rows that failed."""
    extras.check(prompts, output)
    if ray:
        if extras.stats or extras.report:
            raise InputError("--stats and --report describe one engine, so they cannot go with --ray")
        cluster.require_ray()
    with open_source(prompts) as source:
        return _run_job(config, source, output, extras, ray)


def open_chat(config: Config, extras: Extras) -> None:
    extras.check()
    system = Task.load(config.job).system
    with _engine(_with_one_slot(config), extras) as engine:
        converse(engine, system, config.job.thinking)


def score_file(config: Config, path: Path, extras: Extras) -> None:
    try:
        with path.open("rb") as file:
            text = decoded(file).read()
        text.encode()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if not text:
        raise InputError(f"{path} is empty")
    with _engine(_with_one_slot(config), extras) as engine:
        print(msgspec.json.encode(engine.score(text)).decode())


def _run_job(config: Config, source: Source, output: Path | None, extras: Extras, ray: Ray | None) -> int:
    with open_job(config, source, output) as job:
        summary = job.summary
        if not summary.left:
            job.finish()
            say(f"nothing is left to do: {_counts(summary)}")
        else:
            rows = f"{summary.total:,} {'row' if summary.total == 1 else 'rows'}"
            resumed = f"; resuming after {summary.earlier:,}" if summary.earlier else ""
            with _runner(job.config, extras, ray, summary.left) as runner:
                say(
                    f"{source.name} ({job.format}) has {rows}{' to try' if config.job.limit else ''}{resumed}"
                )
                started = time.perf_counter()
                try:
                    job.run(runner)
                finally:
                    _summarize(job, time.perf_counter() - started)
        if summary.cut_off and output:
            say("raise sampling.max_tokens or model.context to run only the rows that were cut off again")
        return summary.failed


@contextlib.contextmanager
def _runner(config: Config, extras: Extras, ray: Ray | None, rows_left: int) -> Iterator[Runner]:
    if ray:
        with cluster.ray_runner(config, ray.address, ray.actors, rows_left) as runner:
            yield runner
    else:
        with _engine(config, extras, batch_job=True) as engine:
            yield Runner.of(engine)


def _summarize(job: Job, seconds: float) -> None:
    summary = job.summary
    rows = _counts(summary)
    if summary.left:
        rows += f", {summary.left:,} left" + (", which the same command resumes" if job.can_resume else "")
    say(
        f"{rows}; in {seconds:,.1f} s, {summary.prompt_tokens:,} prompt tokens "
        f"({summary.cached_tokens:,} cached) and {summary.completion_tokens:,} generated "
        f"({summary.completion_tokens / seconds:,.1f} tokens/s)"
    )


def _counts(summary: Summary) -> str:
    cut_off = f", {summary.cut_off:,} cut off by max_tokens or the context" if summary.cut_off else ""
    return f"{summary.done:,} done, {summary.failed:,} failed{cut_off}"


def _with_one_slot(config: Config) -> Config:
    """One request at a time needs the state of one, and the rest is better spent on experts."""
    return Config.load(config, {"job.slots": 1}) if config.job.slots == "auto" else config


@contextlib.contextmanager
def _engine(config: Config, extras: Extras, batch_job: bool = False) -> Iterator[Engine]:
    started = time.perf_counter()
    with (RecordingEngine if extras.report else Engine)(config, batch_job=batch_job) as engine:
        model, seconds = Path(engine.spec.model_path).name, time.perf_counter() - started
        say(f"{model} is ready after {seconds:.1f} s: {engine.health().description}")
        yield engine
        sys.stdout.flush()
        if extras.stats or extras.report:
            statistics = engine.statistics(detailed=extras.report is not None)
            if extras.stats:
                show_statistics(statistics)
            if extras.report and isinstance(engine, RecordingEngine):
                write_report(extras.report, engine, statistics)
