"""The Python API. The `strata` command uses nothing else to run a model."""

import contextlib
import functools
import itertools
import math
import queue
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import date
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.model.text import template as chat_template
from strata.pipeline import display
from strata.pipeline.checking import convert
from strata.pipeline.config import Config, Sampling
from strata.pipeline.launch import machine
from strata.pipeline.launch.resolve import resolve
from strata.pipeline.results import ChatResult, Health, Result, Score, Stream, Usage
from strata.pipeline.supervisor import Supervisor
from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.memory_plan import MemoryPlan

Prompt = str | list[int] | list[dict[str, Any]]


class Engine:
    """A loaded model and its worker processes. Any number of threads may use it at once."""

    def __init__(
        self, config: Config | str | Path | None = None, overrides: Mapping[str, object] | None = None
    ) -> None:
        self.config = Config.load(config, overrides)
        self.machine = machine.probe()
        self._requests = itertools.count()
        with display.progress_bars() as progress:
            memory = self._amend(resolve(self.config, self.machine, progress))
            self.spec, self.model_file = memory.run, memory.weights.file  # which keeps the descriptors open
            self._supervisor = Supervisor(self.spec, memory.segments, progress)
            self._supervisor.start()
        self._close = weakref.finalize(self, self._supervisor.close)  # also runs at the interpreter's exit

    def generate(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        state_hash: bool | None = None,
        today: date | None = None,
        **sampling: Any,
    ) -> Result:
        """Answers a user message, a list of messages or a list of token ids. With `raw`, continues a text."""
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
        **sampling: Any,
    ) -> Future[Result]:
        """`generate` without the wait. Cancelling the future cancels the request."""
        return self._ask(self._request(prompt, raw, state_hash, today, sampling))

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
        request = self._request(prompt, raw, state_hash, today, sampling)
        request.stream = True
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def on_text(message: messages.Text) -> None:
            if message.text:
                pieces.put(message.text)

        return Stream(self._ask(request, on_text), pieces, lambda: self._supervisor.cancel(request.request))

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
        statistics: messages.Statistics = self._supervisor.ask(question, lambda reply: reply).result()
        return statistics

    def health(self) -> Health:
        """Answers at once, however busy the workers are."""
        failure, descriptions = self._supervisor.failure, self._supervisor.descriptions
        return Health(
            ok=failure is None,
            error=str(failure) if failure else None,
            pids=self._supervisor.processes.pids,
            description="; ".join(filter(None, (descriptions[name] for name in self.spec.workers))),
        )

    def close(self) -> None:
        """Fails the requests in flight, saves the planner's profile and ends the workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The next four serve pipeline/batch and pipeline/protocols, and are no part of the public API.

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No prompt starts meanwhile, so those that are submitted here know the prefixes that they share."""
        self._supervisor.hold(begins=True)
        try:
            yield
        finally:
            self._supervisor.hold(begins=False)

    @functools.cached_property
    def call_format(self) -> chat_template.CallFormat | None:
        source = self.model_file.metadata.get("tokenizer.chat_template")
        return chat_template.call_format(source) if isinstance(source, str) else None

    def submit_chat(
        self,
        prompt: Prompt,
        chat: messages.Chat,
        today: date | None,
        sampling: Mapping[str, Any],
        on_text: Callable[[messages.Text], None] | None,
    ) -> Future[ChatResult]:
        """A string is a text to continue. `on_text` runs on the supervisor's thread."""
        request = self._request(prompt, isinstance(prompt, str), None, today, sampling)
        request.chat, request.stream = chat, on_text is not None
        if chat.grammar and request.ignore_eos:
            raise InputError("ignore_eos cannot go with JSON output or a forced or strict tool call")

        def finish(done: messages.Done) -> ChatResult:
            result = msgspec.structs.asdict(self._result(request, done))
            return ChatResult(**result, spellings=done.spellings, stop=done.stop, thought=done.thought)

        return self._supervisor.ask(request, finish, on_text)

    def count_chat(self, prompt: Prompt, chat: messages.Chat) -> Future[int]:
        request = self._request(prompt, False, None, None, {})
        request.chat, request.count_only = chat, True
        return self._supervisor.ask(request, lambda reply: len(reply.tokens))

    def _amend(self, memory: MemoryPlan) -> MemoryPlan:
        """The run as it starts. pipeline/recording.py has it recorded."""
        return memory

    def _request(
        self,
        prompt: Prompt,
        raw: bool,
        state_hash: bool | None,
        today: date | None,
        options: Mapping[str, Any],
    ) -> messages.Generate:
        if today is not None and not isinstance(today, date):
            raise InputError(f"today must be a datetime.date, not {today!r}")
        values = {**msgspec.structs.asdict(self.config.sampling), **options}
        if isinstance(bias := values["logit_bias"], dict):  # JSON and TOML have only strings for keys
            values["logit_bias"] = {str(token): amount for token, amount in bias.items()}
        sampling = convert(values, Sampling)
        params = {name: getattr(sampling, name) for name in messages.SamplingParams.__struct_fields__}
        params["seed"] = secrets.randbits(32) if sampling.seed is None else sampling.seed
        params["logit_bias"] = {int(token): amount for token, amount in sampling.logit_bias.items()}
        request = messages.Generate(
            request=next(self._requests),
            raw=bool(raw),
            params=messages.SamplingParams(**params),
            max_tokens=sampling.max_tokens,
            stop=[sampling.stop] if isinstance(sampling.stop, str) else sampling.stop,
            stop_ids=sampling.stop_ids,
            ignore_eos=sampling.ignore_eos,
            state_hash=self.config.job.state_hash if state_hash is None else bool(state_hash),
            today=today and date(today.year, today.month, today.day),  # a datetime is a date too
        )
        if isinstance(prompt, str):
            request.prompt = prompt
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            if raw:
                raise InputError("raw is for a text to continue, not for messages")
            request.messages = _chat_messages(prompt)
        else:
            request.prompt = _token_ids(prompt)
        return request

    def _ask(
        self, request: messages.Generate, on_text: Callable[[messages.Text], None] | None = None
    ) -> Future[Result]:
        # The bound method keeps this engine from being collected, and so closed, while the request runs.
        return self._supervisor.ask(request, lambda done: self._result(request, done), on_text)

    def _result(self, request: messages.Generate, done: messages.Done) -> Result:
        usage = Usage(
            prompt_tokens=done.prompt_tokens,
            completion_tokens=len(done.tokens),
            cached_tokens=done.cached_tokens,
        )
        return Result(
            text=done.text,
            tokens=done.tokens,
            finish_reason=done.finish_reason,
            usage=usage,
            lookups=done.lookups,
            seed=request.params.seed if request.params.temperature else None,
            logprobs=done.logprobs,
            state_hash=done.state_hash,
            first_token_s=done.first_token_s,
            last_token_s=done.last_token_s,
        )

    def _tokenize(self, text: str) -> list[int]:
        question = messages.Tokenize(next(self._requests), text)
        tokens: list[int] = self._supervisor.ask(question, lambda reply: reply.tokens).result()
        return tokens

    def _score(self, tokens: list[int], logits: bool) -> messages.Scored:
        question = messages.Score(next(self._requests), tokens, logits)
        scored: messages.Scored = self._supervisor.ask(question, lambda reply: reply).result()
        return scored


def _token_ids(tokens: object) -> list[int]:
    try:
        return msgspec.convert(tokens.tolist() if isinstance(tokens, np.ndarray) else tokens, list[int])
    except msgspec.ValidationError as error:
        raise InputError(
            f"a prompt is a string, a list of messages or a list of token ids: {error}"
        ) from None


def _chat_messages(given: object) -> list[dict[str, Any]]:
    """Only what JSON can hold: a value that the router cannot decode would end it."""
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=list[dict[str, Any]])
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages must be a list of JSON objects: {error}") from None
