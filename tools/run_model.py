"""`strata run` and `strata score`. Each checks its files before the model loads."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from strata.pipeline import Config, Engine, InputError
from strata.pipeline.display import say
from strata.pipeline.jobs import open_output, run_job
from strata.pipeline.rows import BadRow, Row, open_rows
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


def answer_prompt(config: Config, prompt: str, output: Path | None, extras: Extras) -> int:
    """Returns the number of rows that failed."""
    if not prompt:
        raise InputError("the prompt is empty")
    extras.check(output)
    if output:
        with open_output(output) as results:
            return _run_rows(_with_one_slot(config), [Row(id=1, line=1, prompt=prompt)], results, extras)
    with _engine(_with_one_slot(config), extras) as engine:
        print_answer(engine.stream(prompt))
    return 0


def answer_rows(config: Config, prompts: Path, output: Path | None, extras: Extras) -> int:
    """Returns the number of rows that failed."""
    extras.check(prompts, output)
    with open_rows(prompts) as rows, open_output(output, prompts) as results:
        return _run_rows(config, rows, results, extras)


def chat(config: Config, extras: Extras) -> None:
    extras.check()
    with _engine(_with_one_slot(config), extras) as engine:
        converse(engine)


def score_file(config: Config, path: Path) -> None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if not text:
        raise InputError(f"{path} is empty")
    with _engine(_with_one_slot(config), Extras()) as engine:
        print(msgspec.json.encode(engine.score(text)).decode())


def _run_rows(config: Config, rows: Iterable[Row | BadRow], results: BinaryIO, extras: Extras) -> int:
    with _engine(config, extras) as engine:
        started = time.perf_counter()
        summary = run_job(engine, rows, results)
        seconds = time.perf_counter() - started
        rows_text = f"{summary.done} done, {summary.failed} failed"
        say(f"{rows_text}; {summary.completion_tokens} tokens in {seconds:.1f} s")
    return summary.failed


def _with_one_slot(config: Config) -> Config:
    """One request at a time needs the state of one, and the rest is better spent on experts."""
    return Config.load(config, {"job.slots": 1}) if config.job.slots == "auto" else config


@contextlib.contextmanager
def _engine(config: Config, extras: Extras) -> Iterator[Engine]:
    started = time.perf_counter()
    with Engine(config) as engine:
        model, seconds = Path(engine.spec.model_path).name, time.perf_counter() - started
        say(f"{model} is ready after {seconds:.1f} s: {engine.health().description}")
        yield engine
        sys.stdout.flush()
        if extras.stats or extras.report:
            statistics = engine.statistics(detailed=extras.report is not None)
            if extras.stats:
                show_statistics(statistics)
            if extras.report:
                write_report(extras.report, engine, statistics)
