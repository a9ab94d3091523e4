"""`strata run` and `strata score`. Each checks its files before the model loads."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from strata.pipeline import Config, Engine, InputError
from strata.pipeline.batch import cluster
from strata.pipeline.batch.job import Job, Runner, open_job
from strata.pipeline.batch.sources import Source, one_prompt, open_source
from strata.pipeline.display import say
from strata.pipeline.recording import RecordingEngine
from strata.tools.chat import converse, print_answer
from strata.tools.report import write_report
from strata.tools.statistics import show_statistics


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


def chat(config: Config, extras: Extras) -> None:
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
