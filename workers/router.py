"""The router: templates, tokens and admission on the way in; text and stops on the way out."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from strata.model.gguf_file import GgufFile
from strata.model.text_stream import TextStream
from strata.model.tokenizer import Tokenizer
from strata.shm.errors import InputError
from strata.workers import messages as mail
from strata.workers.post import Post
from strata.workers.specs import PRIMARY, ROUTER, SUPERVISOR, WorkerSpec

FinishReason = Literal["stop", "length", "cancelled"]

_SLICE_CHARACTERS = 1 << 16


def run(spec: WorkerSpec, post: Post) -> None:
    router = Router(Tokenizer(GgufFile(Path(spec.run.model_path))), spec.run.context, post)
    post.send(SUPERVISOR, mail.Ready(worker=ROUTER))
    while not isinstance(message := post.receive(None), mail.Stop):
        router.handle(message)


@dataclass
class _Answer:
    """A request between its Start and its Ended."""

    asked: mail.Generate
    start: mail.Start
    text: TextStream
    arrived_at: float
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    lookups: mail.Lookups = field(default_factory=mail.Lookups)
    logprobs: list[mail.TokenLogprobs] = field(default_factory=list)
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    finish_reason: FinishReason | None = None  # set once End is sent


class Router:
    def __init__(self, tokenizer: Tokenizer, context: int, post: Post) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._post = post
        self._answers: dict[int, _Answer] = {}

    def handle(self, message: mail.Message | None) -> None:
        match message:
            case mail.Token():
                if answer := self._running(message.request):
                    self._take_token(answer, message)
            case mail.Generate() | mail.Score() | mail.Tokenize():
                self._admit(message)
            case mail.Cancel():
                if answer := self._running(message.request):
                    self._end(answer, "cancelled")
            case mail.Ended():
                self._finish(message)
            case mail.Refused() | mail.Scored():
                self._answers.pop(message.request, None)
                self._post.send(SUPERVISOR, message)
            case _:
                raise TypeError(f"the router does not take {message!r}")

    def _running(self, request: int) -> _Answer | None:
        answer = self._answers.get(request)
        return answer if answer and answer.finish_reason is None else None

    def _admit(self, message: mail.Generate | mail.Score | mail.Tokenize) -> None:
        try:
            match message:
                case mail.Generate():
                    self._start(message)
                case mail.Score():
                    self._check(message.tokens, room=0)
                    self._post.send(PRIMARY, message)
                case mail.Tokenize():
                    tokens = self._tokenizer.encode(message.text)
                    self._post.send(SUPERVISOR, mail.Tokenized(message.request, tokens))
        except InputError as error:
            self._post.send(SUPERVISOR, mail.Refused(message.request, error.code, str(error), bad_input=True))

    def _start(self, asked: mail.Generate) -> None:
        arrived_at = time.perf_counter()
        tokens = self._encode(asked)
        self._check(tokens, room=1)
        self._check_ids([*asked.draw.logit_bias, *asked.stop_ids])
        start = mail.Start(
            request=asked.request,
            tokens=tokens,
            max_tokens=min(asked.max_tokens, self._context - len(tokens)),
            draw=asked.draw,
            stop_ids=asked.stop_ids + ([] if asked.ignore_eos else sorted(self._tokenizer.stop_ids)),
        )
        self._answers[asked.request] = _Answer(asked, start, TextStream(asked.stop), arrived_at)
        self._post.send(PRIMARY, start)

    def _encode(self, asked: mail.Generate) -> list[int]:
        if isinstance(asked.prompt, list):
            return asked.prompt
        if not asked.prompt and not asked.messages:
            return []
        messages = asked.messages or [{"role": "user", "content": asked.prompt}]
        self._refuse_if_huge("".join(_strings_in(messages)))
        if asked.raw and asked.prompt:
            return self._tokenizer.encode(asked.prompt)
        return self._tokenizer.encode_chat(messages)

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenizing megabytes would stall every other request, so a long text is first counted in slices."""
        if len(text) <= max(_SLICE_CHARACTERS, 8 * self._context):
            return
        counted = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            counted += len(self._tokenizer.encode(text[end - _SLICE_CHARACTERS : end]))
            if counted > 2 * self._context:  # far beyond what the cuts between slices can add
                raise self._too_long(f"about {counted * len(text) // end}")

    def _check(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise InputError("the prompt is empty", "empty_prompt")
        if len(tokens) + room > self._context:
            raise self._too_long(str(len(tokens)))
        self._check_ids(tokens)

    def _check_ids(self, tokens: list[int]) -> None:
        size = self._tokenizer.size
        if (stray := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise InputError(f"token id {stray} is outside the vocabulary, 0 to {size - 1}", "invalid_token")

    def _too_long(self, count: str) -> InputError:
        return InputError(
            f"the prompt has {count} tokens, but model.context is {self._context} for prompt and answer",
            "context_length_exceeded",
        )

    def _take_token(self, answer: _Answer, message: mail.Token) -> None:
        answer.last_token_s = time.perf_counter() - answer.arrived_at
        if not answer.tokens:
            answer.first_token_s = answer.last_token_s
        answer.tokens.append(message.token)
        answer.lookups += message.lookups
        if message.logprobs:
            answer.logprobs.append(message.logprobs)
        is_stop_id = message.token in answer.start.stop_ids
        if not is_stop_id:
            self._emit(answer, answer.text.push(self._tokenizer.token_bytes(message.token)))
        if is_stop_id or answer.text.stopped:
            self._end(answer, "stop")
        elif len(answer.tokens) == answer.start.max_tokens:
            self._end(answer, "length")

    def _emit(self, answer: _Answer, piece: str) -> None:
        if piece:
            answer.pieces.append(piece)
            if answer.asked.stream:
                self._post.send(SUPERVISOR, mail.Text(answer.asked.request, piece))

    def _end(self, answer: _Answer, reason: FinishReason) -> None:
        answer.finish_reason = reason
        wants_hash = answer.asked.state_hash and reason != "cancelled"
        self._post.send(PRIMARY, mail.End(answer.asked.request, len(answer.tokens), wants_hash))
        self._emit(answer, answer.text.finish())

    def _finish(self, ended: mail.Ended) -> None:
        answer = self._answers.pop(ended.request, None)
        if answer is None or answer.finish_reason is None:  # the primary refused it while End was on its way
            return
        done = mail.Done(
            request=ended.request,
            text="".join(answer.pieces),
            tokens=answer.tokens,
            finish_reason=answer.finish_reason,
            prompt_tokens=len(answer.start.tokens),
            cached_tokens=ended.cached_tokens,
            lookups=answer.lookups,
            state_hash=ended.state_hash,
            logprobs=None if answer.asked.draw.logprobs is None else answer.logprobs,
            first_token_s=answer.first_token_s,
            last_token_s=answer.last_token_s,
        )
        self._post.send(SUPERVISOR, done)


def _strings_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match item := pending.pop():
            case str():
                yield item
            case list():
                pending.extend(item)
            case dict():
                pending.extend(item.values())
