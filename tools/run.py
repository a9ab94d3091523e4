"""`strata run` and `strata score`. Each checks its files before the model loads."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from strata.pipeline import Config, Engine, InputError
from strata.pipeline.batch import cluster
from strata.pipeline.batch.job import Job, Runner, open_job
from strata.pipeline.batch.sources import Source, one_prompt, open_source
from strata.pipeline.display import say
from strata.pipeline.recording import RecordingEngine
from strata.tools.chat import converse, print_answer
from strata.tools.options import ConfigOption, ModelArgument, SetOption, StatsOption, load_config
from strata.tools.report import write_report
from strata.tools.statistics import show_statistics


def run(
    model: ModelArgument = None,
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
    """Run the config's [job], or one prompt. With neither, chat in the terminal."""
    if (prompt is not None) + (prompts is not None) + chat > 1:
        raise InputError("give only one of --prompt, --prompts and --chat")
    loaded = load_config(model, config, overrides)
    extras = Extras(stats, report)
    rows = None if chat or prompt is not None else prompts or loaded.job.prompts
    if actors and ray is None:
        raise InputError("--actors needs --ray")
    if ray is not None and not (ray and rows):
        raise InputError("--ray needs an address, and --prompts or job.prompts")
    if prompt is not None:
        failed_rows = answer_prompt(loaded, prompt, output, extras)
    elif rows:
        results = output or loaded.job.output
        on_ray = Ray(ray, actors) if ray else None
        failed_rows = answer_rows(loaded, Path(rows), Path(results) if results else None, extras, on_ray)
    elif output:
        raise InputError("--output needs --prompt, --prompts or job.prompts")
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
        if self.report.resolve() in [path.resolve() for path in taken if path]:
            raise InputError(f"the report would replace {self.report}, which this run also uses")


@dataclass(frozen=True)
class Ray:
    address: str
    actors: int | None


def answer_prompt(config: Config, prompt: str, output: Path | None, extras: Extras) -> int:
    """Returns the number of rows that failed."""
    if not prompt:
        raise InputError("the prompt is empty")
    extras.check(output)
    if output:
        return _run_job(_with_one_slot(config), one_prompt(prompt), output, extras, None)
    with _engine(_with_one_slot(config), extras) as engine:
        print_answer(engine.stream(prompt))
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
    with _engine(_with_one_slot(config), extras) as engine:
        converse(engine)


def score_file(config: Config, path: Path, extras: Extras) -> None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if not text:
        raise InputError(f"{path} is empty")
    with _engine(_with_one_slot(config), extras) as engine:
        print(msgspec.json.encode(engine.score(text)).decode())


def _run_job(config: Config, source: Source, output: Path | None, extras: Extras, ray: Ray | None) -> int:
    with open_job(config, source, output) as job:
        summary = job.summary
        if not summary.left:
            say(f"nothing is left to do: {summary.done:,} done, {summary.failed:,} failed")
            return summary.failed
        with _runner(config, extras, ray, summary.left) as runner:
            rows = f"{summary.total:,} {'row' if summary.total == 1 else 'rows'}"
            resumed = f"; resuming after {summary.earlier:,}" if summary.earlier else ""
            say(f"{source.name} ({source.format}) has {rows}{resumed}")
            started = time.perf_counter()
            try:
                job.run(runner)
            finally:
                _summarize(job, time.perf_counter() - started)
        return summary.failed


@contextlib.contextmanager
def _runner(config: Config, extras: Extras, ray: Ray | None, rows_left: int) -> Iterator[Runner]:
    if ray:
        with cluster.ray_runner(config, ray.address, ray.actors, rows_left) as runner:
            yield runner
    else:
        with _engine(config, extras) as engine:
            yield Runner.of(engine)


def _summarize(job: Job, seconds: float) -> None:
    summary = job.summary
    rows = f"{summary.done:,} done, {summary.failed:,} failed"
    if summary.left:
        rows += f", {summary.left:,} left" + (", which the same command resumes" if job.can_resume else "")
    say(
        f"{rows}; in {seconds:,.1f} s, {summary.prompt_tokens:,} prompt tokens "
        f"({summary.cached_tokens:,} cached) and {summary.completion_tokens:,} generated "
        f"({summary.completion_tokens / seconds:,.1f} tokens/s)"
    )


def _with_one_slot(config: Config) -> Config:
    """One request at a time needs the state of one, and the rest is better spent on experts."""
    return Config.load(config, {"job.slots": 1}) if config.job.slots == "auto" else config


@contextlib.contextmanager
def _engine(config: Config, extras: Extras) -> Iterator[Engine]:
    started = time.perf_counter()
    with (RecordingEngine if extras.report else Engine)(config) as engine:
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
