"""One batch job, from its checks to its last row."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from strata.model.sources import resolve as model_source
from strata.pipeline import display
from strata.pipeline.batch import state
from strata.pipeline.batch.answering import answer_rows
from strata.pipeline.batch.index import Index
from strata.pipeline.batch.ordering import by_prefix
from strata.pipeline.batch.output import OutputFile, OutputStream, open_output
from strata.pipeline.batch.result_rows import Outcome, Written
from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.sources import Source
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.shm.errors import InputError


@dataclass(frozen=True)
class Runner:
    """What answers a job's rows: one engine, or a cluster."""

    model_path: Path
    backend: str
    answer: Callable[[Iterable[Row], datetime], Generator[Outcome, None, None]]
    model_hash: str | None = None  # if it is known already

    @classmethod
    def of(cls, engine: Engine) -> "Runner":
        backend = engine.spec.device.backend if engine.spec.device else "cpu"
        return cls(Path(engine.spec.model_path), backend, lambda *job: answer_rows(engine, *job))


@dataclass
class Summary:
    """The counts of rows include those of earlier runs, and the counts of tokens do not."""

    total: int
    done: int = 0
    failed: int = 0
    earlier: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def left(self) -> int:
        return self.total - self.done - self.failed

    def add(self, outcome: Outcome) -> None:
        self.done += not outcome.failed
        self.failed += outcome.failed
        self.prompt_tokens += outcome.prompt_tokens
        self.cached_tokens += outcome.cached_tokens
        self.completion_tokens += outcome.completion_tokens


class Job:
    def __init__(self, config: Config, index: Index, output: OutputFile | OutputStream) -> None:
        """Makes every check that needs no engine. The output stays as it is unless all of them pass."""
        self.summary = Summary(index.total)
        self._config = config
        self._index = index
        self._output = output
        self._state: state.JobState | None = None
        if isinstance(output, OutputFile) and not output.is_empty:
            self._resume(output)

    @property
    def can_resume(self) -> bool:
        return isinstance(self._output, OutputFile) and not self._output.is_empty

    def run(self, runner: Runner) -> None:
        started = self._begin(runner)
        summary = self.summary
        with (
            display.job_bar(summary.total, summary.earlier, live=not self._output.is_terminal) as show,
            contextlib.closing(runner.answer(by_prefix(self._index.pending()), started)) as outcomes,
        ):
            for outcome in outcomes:
                self._output.append(outcome)
                summary.add(outcome)
                show(summary.total - summary.left, summary.failed, summary.completion_tokens)
        if isinstance(self._output, OutputFile):
            self._output.sync()

    def _begin(self, runner: Runner) -> datetime:
        if self._state:
            for change in state.changed_circumstances(self._state, runner.backend):
                display.say(f"{change}, so the remaining rows may differ from those of an unbroken run")
            return self._state.started
        started = datetime.now().astimezone().replace(microsecond=0)
        if isinstance(self._output, OutputFile):
            model_hash = runner.model_hash or state.hash_model(runner.model_path)
            self._state = state.new_state(
                self._config, runner.model_path, model_hash, runner.backend, started
            )
            state.write_state(self._state, state.state_path(self._output.path))
        return started

    def _resume(self, output: OutputFile) -> None:
        path = state.state_path(output.path)
        if not path.exists():
            raise InputError(
                f"the output, {output.name}, is not empty, and no {path.name} lies beside it to resume from; "
                "remove it or name another file"
            )
        self._state = state.read_state(path)
        if changes := state.changed_settings(self._state, self._config):
            raise _cannot_resume(output, "; ".join(changes))
        outdated = self._count_results(output)
        if not state.is_same_model(self._state.model, find_model(self._config)):
            raise _cannot_resume(
                output, f"the model is not the {self._state.model.source} that began the job"
            )
        output.repair(outdated)
        self.summary.earlier = self.summary.done + self.summary.failed

    def _count_results(self, output: OutputFile) -> set[int]:
        """Returns the lines that hold nothing worth keeping."""
        decoder, outdated = msgspec.json.Decoder(Written), set()
        for number, line in enumerate(output.lines(), start=1):
            if b"\0" in line or line.isspace():  # a power cut can leave zeros in place of rows
                outdated.add(number)
                continue
            try:
                written = decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise InputError(
                    f"cannot resume {output.name}: line {number} is not a result row ({error}); "
                    "delete that line"
                ) from None
            if (problem := self._index.claim(*written.row)) is None:
                self.summary.done += not written.failed
                self.summary.failed += written.failed
            elif written.failed:  # the row was mended or removed
                outdated.add(number)
            else:
                row_id = msgspec.json.encode(written.row[0]).decode()[:100]
                problem = f"the row with the id {row_id} {problem}"
                raise _cannot_resume(output, problem, f"delete line {number} of the output, ")
        return outdated


@contextlib.contextmanager
def open_job(config: Config, source: Source, output: Path | None) -> Iterator[Job]:
    if source.path and output:
        if source.path.is_dir() and output.resolve().is_relative_to(source.path.resolve()):
            raise InputError(f"the output, {output}, is inside the folder of prompts")
        with contextlib.suppress(OSError):
            if output.is_file() and output.samefile(source.path):
                raise InputError(f"the output, {output}, is the prompts file itself")
    with open_output(output) as results, contextlib.closing(Index(source)) as index:
        job = Job(config, index, results)
        if (row := index.first_broken) and row.error:  # now, while someone may still be watching
            count = f"{index.broken:,} of {index.total:,} rows cannot run"
            display.say(f"{count}; the first is row {row.number}, on line {row.line}: {row.error[1]}")
        yield job


def find_model(config: Config) -> Path:
    if config.model.source is None:
        raise InputError("no model is named: set model.source, or write a config with `strata init`")
    with display.progress_bars() as progress:
        return model_source.resolve(config.model.source, progress)


def _cannot_resume(output: OutputFile, cause: str, other_way: str = "") -> InputError:
    remedy = f"Undo the change, {other_way}or name another output"
    return InputError(f"cannot resume {output.name}: {cause}. {remedy}", "job_changed")
