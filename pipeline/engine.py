"""The Python API. The `strata` command uses nothing else to run a model."""

import contextlib
import itertools
import math
import os
import queue
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.model.text.chat import Delta
from strata.pipeline import display
from strata.pipeline.checking import convert
from strata.pipeline.config import Config
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import expected_workers
from strata.pipeline.launch.read_ahead import ReadAhead
from strata.pipeline.launch.resolve import resolve
from strata.pipeline.results import Health, Result, Score, Stream
from strata.pipeline.supervisor import Question, Supervisor
from strata.shm.errors import InputError, StrataError
from strata.workers import messages
from strata.workers.memory_plan import MemoryPlan
from strata.workers.request import Request, SamplingParams

Prompt = str | list[int] | list[dict[str, Any]] | Request
OnUpdate = Callable[[messages.Update], None]

MAX_REQUEST_BYTES = 64 << 20

_SAMPLING_SOURCES = {"file": "the model file", "family": "the model's family", "greedy": ""}
_NAMED_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


class Engine:
    """A loaded model and its worker processes. Any number of threads may use it at once."""

    def __init__(
        self,
        config: Config | str | Path | None = None,
        overrides: Mapping[str, object] | None = None,
        *,
        batch_job: bool = False,
    ) -> None:
        """With `batch_job`, it runs as many requests at once as gives the most tokens a second."""
        self.config = Config.load(config, overrides)
        self.machine = machine.probe()
        self._requests = itertools.count()
        self._groups: dict[int, int] = {}  # by the thread that is inside `together`
        self._pid = os.getpid()
        with display.progress_bars() as progress, contextlib.closing(ReadAhead(self.machine)) as read_ahead:
            self._supervisor = Supervisor(expected_workers(self.config), progress)
            try:
                memory = self._amend(
                    resolve(self.config, self.machine, progress, read_ahead.start, batch_job)
                )
                self.spec, self.model_file = memory.run, memory.weights.file  # the workers share its files
                if memory.run.expert_ram_bytes is not None:  # they will be read past the page cache
                    read_ahead.stop_experts()
                self._supervisor.start(self.spec, memory.segments, read_ahead.stop_experts)
            except BaseException:
                self._supervisor.close()
                raise
        self._close = weakref.finalize(self, self._supervisor.close)  # also runs at the interpreter's exit
        self.abilities: messages.Abilities = self._ask(messages.Describe(next(self._requests))).result()
        self.sampling = self.config.sampling.over(self.abilities.sampling)  # for what a request leaves unset

    def generate(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        state_hash: bool | None = None,
        today: date | None = None,
        **sampling: Any,
    ) -> Result:
        """Answers a user message, messages, token ids or a Request. With `raw`, continues a text."""
        future = self.submit(prompt, raw=raw, state_hash=state_hash, today=today, **sampling)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nobody waits for it

    def submit(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        state_hash: bool | None = None,
        today: date | None = None,
        on_update: OnUpdate | None = None,
        **sampling: Any,
    ) -> Future[Result]:
        """`generate` without the wait. Cancelling the future cancels the request.

        `on_update` gets the answer as it grows, ten times a second. It runs on the supervisor's thread.
        """
        request = self._request(prompt, raw, state_hash, today, sampling)
        return self._generate(next(self._requests), request, "gathered" if on_update else "none", on_update)

    def stream(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        state_hash: bool | None = None,
        today: date | None = None,
        **sampling: Any,
    ) -> Stream:
        """`generate`, piece by piece."""
        number, request = next(self._requests), self._request(prompt, raw, state_hash, today, sampling)
        deltas: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()

        def on_update(update: messages.Update) -> None:
            for delta in update.deltas:
                deltas.put(delta)

        future = self._generate(number, request, "each_token", on_update)
        return Stream(future, deltas, lambda: self._supervisor.cancel(number))

    def tokenize(
        self, prompt: str | Request, *, bos: bool = False, control_tokens: bool = True, pieces: bool = False
    ) -> Future[messages.Tokenized]:
        """The tokens of a raw text, or of a request's whole prompt. `pieces` adds each token's bytes."""
        if isinstance(prompt, Request):
            body, bos = _encoded(prompt), True
        else:
            body = _encoded(Request(prompt=prompt))
        return self._ask(messages.Tokenize(next(self._requests), body, bos, control_tokens, pieces))

    def detokenize(self, tokens: Sequence[int]) -> Future[messages.Tokenized]:
        """Its `pieces`, joined, are the text. A control token shows as its name."""
        return self.tokenize(Request(prompt=_token_ids(tokens)), pieces=True)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The requests that this thread submits in the block start after it, and share their prefill."""
        self._check_process()
        if (thread := threading.get_ident()) in self._groups:
            yield
            return
        self._groups[thread] = next(self._requests)
        try:
            yield
        finally:
            self._supervisor.close_group(self._groups.pop(thread))

    def score(self, text: str | Sequence[int]) -> Score:
        """The perplexity of a text or of token ids, read in separate pieces of model.context tokens."""
        tokens = self._tokenize(text) if isinstance(text, str) else _token_ids(text)
        if len(tokens) < 2:
            raise InputError(
                f"scoring needs at least 2 tokens, and the text has {len(tokens)}", "empty_prompt"
            )
        logprobs: list[float] = []
        for start in range(0, len(tokens) - 1, self.spec.context):
            logprobs += self._score(tokens[start : start + self.spec.context], logits=False).logprobs
        perplexity = math.exp(-math.fsum(logprobs) / len(logprobs))
        return Score(tokens=len(tokens), predicted=len(logprobs), perplexity=perplexity)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, [tokens, vocabulary]."""
        scored = self._score(_token_ids(tokens), logits=True)
        return np.frombuffer(bytearray(scored.logits or b""), np.float32).reshape(len(tokens), -1)

    def statistics(self, detailed: bool = False) -> messages.Statistics:
        """Totals since the start. `detailed` adds lookups per expert and hit rates at other cache sizes."""
        question = messages.AskStatistics(next(self._requests), detailed)
        statistics: messages.Statistics = self._ask(question).result()
        return statistics

    def health(self) -> Health:
        """Answers at once, however busy the workers are."""
        failure, descriptions = self._supervisor.failure, self._supervisor.descriptions
        devices = filter(None, (descriptions[name] for name in self.spec.workers))
        return Health(
            ok=failure is None,
            error=str(failure) if failure else None,
            pids=self._supervisor.processes.pids,
            description="; ".join([*devices, self._describe_sampling()]),
        )

    def close(self) -> None:
        """Fails the requests in flight, saves the planner's profile and ends the workers."""
        self._close()
        for file in self.model_file.files.values():
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _amend(self, memory: MemoryPlan) -> MemoryPlan:
        """A hook by which RecordingEngine changes the plan before the workers start."""
        return memory

    def _describe_sampling(self) -> str:
        configured, used = self.config.sampling.given(), self.sampling.given()
        names = [name for name in _NAMED_SAMPLING if name in used] if used["temperature"] else ["temperature"]
        model = _SAMPLING_SOURCES[self.abilities.sampling_source]
        sources = dict.fromkeys("the config" if name in configured else model for name in names)
        values = ", ".join(f"{name} {used[name]:g}" for name in names)
        origin = " and ".join(filter(None, sources))
        return (values if used["temperature"] else "greedy sampling") + (f" from {origin}" if origin else "")

    def _request(
        self,
        prompt: Prompt,
        raw: bool,
        state_hash: bool | None,
        today: date | None,
        options: Mapping[str, Any],
    ) -> Request:
        """The prompt as a Request, with its sampling checked and the defaults and a seed filled in."""
        request = _as_request(prompt, raw)
        values = request.sampling.given() | dict(options)
        if isinstance(bias := values.get("logit_bias"), dict):  # JSON and TOML have only strings for keys
            values["logit_bias"] = {str(token): amount for token, amount in bias.items()}
        sampling = convert(values, SamplingParams).over(self.sampling)
        if sampling.seed is None:
            sampling = msgspec.structs.replace(sampling, seed=secrets.randbits(32))
        if (today := today or request.today) is not None and not isinstance(today, date):
            raise InputError(f"today must be a datetime.date, not {today!r}")
        hash_settings = (state_hash, request.state_hash, self.config.job.state_hash)
        return msgspec.structs.replace(
            request,
            sampling=sampling,
            state_hash=next(bool(each) for each in hash_settings if each is not None),
            today=today and date(today.year, today.month, today.day),  # a datetime is a date too
        )

    def _generate(
        self,
        number: int,
        request: Request,
        updates: Literal["none", "gathered", "each_token"],
        on_update: OnUpdate | None,
    ) -> Future[Result]:
        self._check_process()
        question = messages.Generate(
            number, _encoded(request), updates, self._groups.get(threading.get_ident())
        )
        return self._supervisor.ask(question, self._result, on_update)

    def _result(self, done: messages.Done) -> Result:
        # A bound method keeps this engine from being collected, and so closed, while a request runs.
        return done.result

    def _ask(self, question: Question) -> Future[Any]:
        self._check_process()
        return self._supervisor.ask(question, lambda reply: reply)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise StrataError(
                f"this engine belongs to process {self._pid}, and a forked child cannot use it; "
                "make an Engine in the child, or share one between threads"
            )

    def _tokenize(self, text: str) -> list[int]:
        body = _encoded(Request(prompt=text), limit=None)  # a text to score can be a whole corpus
        question = messages.Tokenize(next(self._requests), body, bos=True, control_tokens=False)
        tokens: list[int] = self._ask(question).result().tokens
        return tokens

    def _score(self, tokens: list[int], logits: bool) -> messages.Scored:
        scored: messages.Scored = self._ask(messages.Score(next(self._requests), tokens, logits)).result()
        return scored


def _as_request(prompt: Prompt, raw: bool) -> Request:
    if isinstance(prompt, Request):
        return prompt
    if isinstance(prompt, str):
        is_raw = raw or not prompt
        return Request(prompt=prompt) if is_raw else Request(messages=[{"role": "user", "content": prompt}])
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        if raw:
            raise InputError("raw is for a text to continue, not for messages")
        return Request(messages=prompt)
    return Request(prompt=_token_ids(prompt))


def _token_ids(tokens: object) -> list[int]:
    try:
        return msgspec.convert(tokens.tolist() if isinstance(tokens, np.ndarray) else tokens, list[int])
    except msgspec.ValidationError as error:
        raise InputError(
            f"a prompt is a string, a list of messages or a list of token ids: {error}"
        ) from None


def _encoded(request: Request, limit: int | None = MAX_REQUEST_BYTES) -> bytes:
    try:
        body = msgspec.json.encode(request)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a request can hold only what JSON can: {error}") from None
    if limit is not None and len(body) > limit:
        raise InputError(f"the request has {len(body)} bytes, and the limit is {limit}", "request_too_large")
    return body
