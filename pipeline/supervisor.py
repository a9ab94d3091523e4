"""Spawns the workers, watches them, and carries requests to them and their replies back."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from strata.pipeline import display
from strata.pipeline.processes import Processes
from strata.shm.errors import InputError, StrataError
from strata.workers import messages
from strata.workers.backends import BackendName
from strata.workers.channel import Channel
from strata.workers.specs import CPU_EXPERTS, PRIMARY, ROUTER, SUPERVISOR, RunSpec

T = TypeVar("T")
Question = messages.Generate | messages.Score | messages.Tokenize | messages.Describe | messages.AskStatistics

_TICK_S = 0.2  # between checks of the processes
_FAILURE_WAIT_S = 0.2  # a worker's Failed message may arrive just after its exit
_STOP_S = 3.0  # for an orderly exit, before the kill
_CLOSE_S = 30.0


class RequestError(StrataError):
    """One request failed through no fault of its own, and the engine goes on."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class _Pending(Generic[T]):
    future: Future[T]
    convert: Callable[[Any], T]
    on_update: Callable[[messages.Update], None] | None


class Supervisor:
    """One thread owns the processes and the inbox. Every method may be called from any other thread."""

    def __init__(self, expected: Mapping[str, BackendName | None], progress: display.ShowProgress) -> None:
        """Starts the `expected` workers, which load their code and wait. `start` or `close` must follow."""
        self.failure: StrataError | None = None  # once set, every request fails with it
        self.descriptions: dict[str, str] = {}  # of the workers that are ready
        self.processes = Processes()
        self._plan: Future[tuple[RunSpec, Mapping[str, int]]] = Future()
        self._run_id = secrets.token_hex(8)
        self._channel = Channel(self._run_id, SUPERVISOR)
        self._progress = progress
        self._on_arena: Callable[[], None] = lambda: None
        self._pending: dict[int, _Pending[Any]] = {}
        self._lock = threading.Lock()  # guards `failure` and `_pending`
        self._silent_ticks: dict[str, int] = {}
        self._started = threading.Event()  # set when all workers are ready, or all are gone
        self._thread = threading.Thread(target=self._supervise, args=(expected,), name="strata", daemon=True)
        self._thread.start()

    def start(self, run: RunSpec, segment_sizes: Mapping[str, int], on_arena: Callable[[], None]) -> None:
        """Returns when every worker is ready. Calls `on_arena` once they have RAM to read experts into."""
        self._on_arena = on_arena
        self._plan.set_result((run, segment_sizes))
        self._started.wait()
        if self.failure:
            raise self.failure

    def ask(
        self,
        question: Question,
        convert: Callable[[Any], T],
        on_update: Callable[[messages.Update], None] | None = None,
    ) -> Future[T]:
        """The future holds `convert(reply)`. Both callbacks run on the supervisor's thread."""
        future: Future[T] = Future()
        with self._lock:
            if self.failure:
                raise StrataError(str(self.failure))
            try:
                self._channel.send(
                    PRIMARY if isinstance(question, messages.AskStatistics) else ROUTER, question
                )
            except (TypeError, ValueError, OverflowError, RecursionError) as error:
                raise InputError(f"the request holds a value that cannot be sent: {error}") from None
            self._pending[question.request] = _Pending(future, convert, on_update)
        request = question.request
        future.add_done_callback(lambda done: self.cancel(request) if done.cancelled() else None)
        return future

    def cancel(self, request: int) -> None:
        self._channel.send(ROUTER, messages.Cancel(request))

    def close_group(self, group: int) -> None:
        self._channel.send(ROUTER, messages.CloseGroup(group))

    def close(self) -> None:
        self._plan.cancel()
        if self._thread.is_alive():
            self._channel.send(SUPERVISOR, messages.Stop())
            if threading.current_thread() is not self._thread:
                self._thread.join(_CLOSE_S)

    def _supervise(self, expected: Mapping[str, BackendName | None]) -> None:
        try:
            self.processes.prepare(expected)
            self._run, segment_sizes = self._plan.result()
            self._silent_ticks = dict.fromkeys(self._run.workers, 0)
            self.processes.spawn(self._run, self._run_id, segment_sizes)
            self._watch()
            self._fail(StrataError("the engine is closed"))
            if self._started.is_set():
                self._stop_in_order()
        except CancelledError:
            pass
        except StrataError as error:
            self._fail(error)
        except Exception as error:
            self._fail(StrataError(f"the supervisor failed: {error!r}"))
        finally:
            self.processes.kill()
            self._channel.close()
            self._started.set()

    def _watch(self) -> None:
        """Returns on Stop, and raises when the run cannot go on."""
        next_tick = time.monotonic() + _TICK_S
        while not isinstance(message := self._channel.receive(next_tick - time.monotonic()), messages.Stop):
            if message:
                self._handle(message)
            if time.monotonic() >= next_tick:
                self._check_workers()
                next_tick = time.monotonic() + _TICK_S

    def _check_workers(self) -> None:
        if deaths := self.processes.deaths():
            deadline = time.monotonic() + _FAILURE_WAIT_S
            while (left := deadline - time.monotonic()) > 0 and (message := self._channel.receive(left)):
                self._handle(message)
            raise StrataError("; ".join(deaths))
        for name in self._silent_ticks:
            # Counting ticks rather than time means that a pause of this process is no false alarm.
            self._silent_ticks[name] += 1
            if self._silent_ticks[name] * _TICK_S > self._run.patience_s:
                raise StrataError(
                    f"the {name} worker (pid {self.processes.pids[name]}) is frozen: "
                    f"no sign of life for {self._run.patience_s:g} s"
                )

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Update():
                with self._lock:  # `ask` may have sent the request, and not yet noted it
                    pending = self._pending.get(message.request)
                if pending and pending.on_update:
                    pending.on_update(message)
            case messages.Alive():
                self._silent_ticks[message.worker] = 0
            case (
                messages.Done()
                | messages.Scored()
                | messages.Tokenized()
                | messages.Abilities()
                | messages.Statistics()
                | messages.Refused()
            ):
                self._deliver(message.request, message)
            case messages.Progress():
                self._progress(message.task, message.done, message.total)
            case messages.Notice():
                display.say(message.text)
            case messages.Ready():
                self.descriptions[message.worker] = message.description
                if message.worker == CPU_EXPERTS:
                    self._on_arena()
                if len(self.descriptions) == len(self._run.workers):
                    self._started.set()
            case messages.Failed(bad_input=True):
                raise InputError(message.reason)
            case messages.Failed():
                raise StrataError(_describe_failure(message))

    def _deliver(self, request: int, reply: messages.Message) -> None:
        with self._lock:
            pending = self._pending.pop(request, None)
        if pending is None or not pending.future.set_running_or_notify_cancel():
            return
        if isinstance(reply, messages.Refused):
            pending.future.set_exception(_as_error(reply))
        else:
            pending.future.set_result(pending.convert(reply))

    def _fail(self, error: StrataError) -> None:
        with self._lock:
            self.failure = self.failure or error
            waiting, self._pending = self._pending, {}
        for pending in waiting.values():
            if pending.future.set_running_or_notify_cancel():
                pending.future.set_exception(StrataError(str(error)))

    def _stop_in_order(self) -> None:
        """The primary goes first, since a step that it has begun needs the others."""
        for names in ([PRIMARY], [name for name in self._run.workers if name != PRIMARY]):
            for name in names:
                self._channel.send(name, messages.Stop())
            self.processes.wait(names, _STOP_S)
        while message := self._channel.receive(0):
            if isinstance(message, messages.Notice):
                display.say(message.text)
            elif isinstance(message, messages.Failed):
                display.say(_describe_failure(message))


def _as_error(refused: messages.Refused) -> StrataError:
    if not refused.bad_input:
        return RequestError(refused.message, refused.code)
    error = InputError(refused.message, refused.code, refused.parameter)
    error.prompt_tokens = refused.prompt_tokens
    return error


def _describe_failure(failed: messages.Failed) -> str:
    return f"the {failed.worker} worker failed: {failed.reason}"
