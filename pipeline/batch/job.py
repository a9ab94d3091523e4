"""One batch job: checks its files, runs its rows, and verifies that the output has them all."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as model_source
from strata.pipeline import display
from strata.pipeline.batch import settings, state
from strata.pipeline.batch.answering import answer_rows
from strata.pipeline.batch.index import Index
from strata.pipeline.batch.inputs.sources import Source
from strata.pipeline.batch.notices import describe_input, describe_settings
from strata.pipeline.batch.ordering import by_prefix
from strata.pipeline.batch.outputs.files import real_path
from strata.pipeline.batch.outputs.result_file import ResultStream
from strata.pipeline.batch.outputs.result_rows import Outcome
from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.store import Counts, Store, open_output
from strata.pipeline.batch.task import Task
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.shm.errors import InputError, StrataError

_PASSES = 4  # an editor's save can remove finished rows; they run again, up to this many passes


@dataclass(frozen=True)
class Runner:
    """What answers a job's rows: one engine, or a cluster."""

    model: GgufFile
    backend: str
    answer: Callable[[Iterable[Row], datetime], Generator[Outcome, None, None]]
    model_hash: str | None = None  # if it is known already
    resolved: settings.Settings = field(default_factory=dict)  # its values for what the config leaves open

    @classmethod
    def of(cls, engine: Engine) -> "Runner":
        return cls(
            engine.model_file,
            engine.spec.device.backend if engine.spec.device else "cpu",
            lambda *job: answer_rows(engine, *job),
            resolved={settings.CONTEXT: engine.spec.context, **settings.sampling_settings(engine.sampling)},
        )


@dataclass
class Summary:
    """The counts of rows include those of earlier runs, and the counts of tokens do not."""

    total: int
    done: int = 0
    failed: int = 0
    cut_off: int = 0  # of those that are done: ended by max_tokens or the context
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
        self.cut_off += outcome.cut_off
        self.prompt_tokens += outcome.prompt_tokens
        self.cached_tokens += outcome.cached_tokens
        self.completion_tokens += outcome.completion_tokens

    def recount(self, counts: Counts) -> None:
        self.done, self.failed, self.cut_off = counts.done, counts.failed, counts.cut_off


class Job:
    def __init__(
        self, config: Config, inherited: settings.Settings, index: Index, output: Store | ResultStream
    ) -> None:
        self.config = config  # includes `inherited`: the settings that a resumed job began with
        self.format = index.layout.format
        self.summary = Summary(index.total)
        self._settings = settings.settings_of(config, index.maker.task)
        self._inherited = inherited
        self._index = index
        self._output = output
        if isinstance(output, Store):
            self.summary.recount(output.resume(index, self._settings))
            self.summary.earlier = self.summary.done + self.summary.failed

    @property
    def can_resume(self) -> bool:
        return isinstance(self._output, Store) and self._output.results.size > 0

    def run(self, runner: Runner) -> None:
        """Returns only if the output holds every row."""
        for notice in describe_settings(self._index, self._inherited, runner.resolved):
            display.say(notice)
        if isinstance(self._output, ResultStream):
            self._answer(runner, self._output.append, _now(), live=not self._output.is_terminal)
            return
        store = self._output
        if store.state:
            if not store.state.model.found_in(runner.model):
                raise StrataError(f"{self.config.model.source} was replaced while it loaded")
            for change in store.state.changed_circumstances(runner.backend):
                display.say(f"{change}, so the remaining rows may differ from those of an unbroken run")
        saved = settings.with_least_context(store.state or self._new_state(runner), runner.resolved)
        store.begin(saved, self._index)
        for _ in range(_PASSES):
            self._answer(runner, store.results.append, saved.started, live=True)
            self.summary.recount(store.verify(self._index))
            if not self.summary.left:
                store.write_table(self._index)
                return
            display.say(
                f"{store.results.name} was changed while the job ran, and lacks {self.summary.left:,} rows"
            )
        raise StrataError(f"something keeps changing {store.results.name}; close it, and resume the job")

    def finish(self) -> None:
        """In place of `run`, if no row is left."""
        if isinstance(store := self._output, Store) and store.state:
            store.begin(store.state, self._index)
            if store.table:
                store.verify(self._index)
                store.write_table(self._index)

    def _answer(
        self, runner: Runner, append: Callable[[Outcome], None], started: datetime, live: bool
    ) -> None:
        summary = self.summary
        with (
            display.job_bar(summary.total, summary.total - summary.left, live) as show,
            contextlib.closing(self._index.pending()) as rows,
            contextlib.closing(runner.answer(by_prefix(rows), started)) as outcomes,
        ):
            for outcome in outcomes:
                append(outcome)
                summary.add(outcome)
                show(summary.total - summary.left, summary.failed, summary.completion_tokens)

    def _new_state(self, runner: Runner) -> state.JobState:
        return state.JobState(
            state.VERSION,
            started=_now(),
            model=state.identify_model(str(self.config.model.source), runner.model, runner.model_hash),
            settings=self._settings,
            resolved=runner.resolved,
            strata=state.release(),
            backend=runner.backend,
        )


@contextlib.contextmanager
def open_job(config: Config, source: Source, path: Path | None) -> Iterator[Job]:
    """Makes every check that needs no engine. The output stays as it is until the job runs."""
    task, inherited = Task.load(config.job), {}
    if path and source.path:
        _check_apart(source, source.path, path)
    with open_output(path) as output:
        if isinstance(output, Store):
            output.load(lambda: GgufFile(find_model(config)), settings.settings_of(config, task))
            if output.state and (inherited := settings.inherited(output.state, config)):
                config = Config.load(config, inherited)
                task = task.with_data(config.job.data)
        with contextlib.closing(Index(source, task, config.job)) as index:
            job = Job(config, inherited, index, output)
            for notice in describe_input(index):
                display.say(notice)
            yield job


def find_model(config: Config) -> Path:
    if config.model.source is None:
        raise InputError("no model is named: set model.source, or write a config with `strata init`")
    with display.progress_bars() as progress:
        return model_source.resolve(config.model.source, progress)


def _check_apart(source: Source, prompts: Path, output: Path) -> None:
    if not source.folders.isdisjoint(real_path(output).parents):
        raise InputError(f"the output, {output}, is inside the folder of prompts")
    with contextlib.suppress(OSError):
        if output.is_file() and output.samefile(prompts):
            raise InputError(f"the output, {output}, is the prompts file itself")


def _now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)
