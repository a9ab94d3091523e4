"""The router: templates, tokens and admission on the way in; text and stops on the way out."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from strata.model.text.detokenizer import Detokenizer
from strata.model.text.template import GRAMMAR_STARTS, THOUGHT_END, THOUGHT_START, Thought
from strata.model.text.tokenizer import Tokenizer
from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.model_file import open_model
from strata.workers.router.cache_explainer import CacheExplainer
from strata.workers.specs import PRIMARY, ROUTER, SUPERVISOR, WorkerSpec

FinishReason = Literal["stop", "length", "cancelled"]

# Each HTTP event takes a core from the step for most of a millisecond, so their tokens go out together.
_GATHER_S = 0.1


def run(spec: WorkerSpec, channel: Channel) -> None:
    router = Router(Tokenizer(open_model(spec.run)), spec.run.context, channel)
    channel.send(SUPERVISOR, messages.Ready(worker=ROUTER))
    while not isinstance(message := channel.receive(None), messages.Stop):
        router.handle(message)


@dataclass
class _Answer:
    """A request between its admission and its Ended."""

    asked: messages.Generate
    start: messages.Start
    text: Detokenizer
    arrived_at: float
    thought: Thought
    phase: Literal["thought", "gap", "answer"]  # stop strings count only in the answer
    compiling: Future[Any] | None = None  # its grammar; until that is done, the primary does not have it
    stop: str | int | None = None
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[messages.TokenLogprobs] = field(default_factory=list)
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    finish_reason: FinishReason | None = None  # set once End is sent


class Router:
    def __init__(self, tokenizer: Tokenizer, context: int, channel: Channel) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._channel = channel
        self._answers: dict[int, _Answer] = {}
        self._gathered: dict[int, messages.Text] = {}
        self._sent_at = 0.0
        self._explainer = CacheExplainer(tokenizer)

    def handle(self, message: messages.Message | None) -> None:
        match message:
            case messages.Token():
                if answer := self._running(message.request):
                    self._take_token(answer, message)
            case messages.Generate() | messages.Score() | messages.Tokenize():
                self._admit(message)
            case messages.Prefilled():
                pass
            case messages.Hold():
                self._channel.send(PRIMARY, message)
            case messages.Cancel():
                if answer := self._running(message.request):
                    self._end(answer, "cancelled")
            case messages.Checked():
                if answer := self._running(message.request):
                    self._send_start(answer)
            case messages.Ended():
                self._finish(message)
            case messages.Refused() | messages.Scored():
                self._answers.pop(message.request, None)
                self._send_gathered()
                self._channel.send(SUPERVISOR, message)
            case _:
                raise TypeError(f"the router does not take {message!r}")
        if time.perf_counter() >= self._sent_at + _GATHER_S:
            self._send_gathered()

    def _running(self, request: int) -> _Answer | None:
        answer = self._answers.get(request)
        return answer if answer and answer.finish_reason is None else None

    def _admit(self, message: messages.Generate | messages.Score | messages.Tokenize) -> None:
        try:
            match message:
                case messages.Generate():
                    self._start(message)
                case messages.Score():
                    self._check(message.tokens, room=0)
                    self._channel.send(PRIMARY, message)
                case messages.Tokenize():
                    tokens = self._tokenizer.encode(message.text)
                    self._channel.send(SUPERVISOR, messages.Tokenized(message.request, tokens))
        except InputError as error:
            self._channel.send(
                SUPERVISOR, messages.Refused(message.request, error.code, str(error), bad_input=True)
            )

    def _start(self, asked: messages.Generate) -> None:
        arrived_at = time.perf_counter()
        tokens, thought = self._encode(asked)
        if asked.count_only:
            self._channel.send(SUPERVISOR, messages.Tokenized(asked.request, tokens))
            return
        self._check(tokens, room=1)
        self._check_ids([*asked.params.logit_bias, *asked.stop_ids])
        chat = asked.chat or messages.Chat()
        start = messages.Start(
            request=asked.request,
            tokens=tokens,
            max_tokens=min(asked.max_tokens, self._context - len(tokens)),
            params=asked.params,
            stop_ids=asked.stop_ids + ([] if asked.ignore_eos else sorted(self._tokenizer.stop_ids)),
            grammar=chat.grammar and f"{GRAMMAR_STARTS[thought]}\n{chat.grammar}",
            reasoning_limit=self._reasoning_limit(chat.reasoning_budget, thought),
            turns=self._tokenizer.turn_starts(tokens),
        )
        if chat.explain_cache and (explanation := self._explainer.explain(tokens)):
            self._channel.send(SUPERVISOR, messages.Notice(explanation))
        answer = self._answers[asked.request] = _Answer(
            asked,
            start,
            Detokenizer(asked.stop),
            arrived_at,
            thought,
            "thought" if thought == "open" else "answer",
        )
        if start.grammar:
            answer.compiling = self._tokenizer.matcher(start.grammar)
            answer.compiling.add_done_callback(lambda done: self._checked(start, done))
        else:
            self._send_start(answer)

    def _checked(self, start: messages.Start, compiled: Future[Any]) -> None:
        if compiled.cancelled():
            return
        if error := compiled.exception():
            code = error.code if isinstance(error, InputError) else "invalid_schema"
            self._channel.send(ROUTER, messages.Refused(start.request, code, str(error), bad_input=True))
        else:
            self._channel.send(ROUTER, messages.Checked(start.request))

    def _send_start(self, answer: _Answer) -> None:
        answer.compiling = None
        self._channel.send(PRIMARY, answer.start)
        if answer.asked.stream:
            self._channel.send(
                SUPERVISOR, messages.Text(answer.asked.request, "", len(answer.start.tokens), answer.thought)
            )

    def _encode(self, asked: messages.Generate) -> tuple[list[int], Thought]:
        if isinstance(asked.prompt, list):
            return asked.prompt, "off"
        if not asked.prompt and not asked.messages:
            return [], "off"
        conversation = asked.messages or [{"role": "user", "content": asked.prompt}]
        chat = asked.chat or messages.Chat()
        given = [conversation, chat.tools, chat.variables, chat.prefill]
        if estimate := self._tokenizer.estimate_if_huge(given, self._context):
            raise self._too_long(f"about {estimate}")
        if asked.raw and asked.prompt:
            return self._tokenizer.encode(asked.prompt), "off"
        tokens, thought = self._tokenizer.encode_turn(
            conversation, chat.tools, chat.variables, asked.today, chat.prefill
        )
        return tokens, thought if asked.chat else "off"

    def _reasoning_limit(self, budget: int | None, thought: Thought) -> messages.ReasoningLimit | None:
        if budget is None or thought == "off":
            return None
        opener, closer = map(self._tokenizer.token_named, (THOUGHT_START, THOUGHT_END))
        if opener is None or closer is None:
            raise InputError("this model's thoughts cannot be given a budget", "unsupported_parameter")
        return messages.ReasoningLimit(budget, None if thought == "open" else opener, closer)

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

    def _take_token(self, answer: _Answer, message: messages.Token) -> None:
        answer.last_token_s = time.perf_counter() - answer.arrived_at
        if not answer.tokens:
            answer.first_token_s = answer.last_token_s
        answer.tokens.append(message.token)
        if message.logprobs:
            answer.logprobs.append(message.logprobs)
        if message.token in answer.start.stop_ids:
            answer.stop = message.token
        else:
            self._emit(answer, self._text_of(answer, message.token), message.logprobs)
            answer.stop = answer.text.stop
        if answer.stop is not None:
            self._end(answer, "stop")
        elif len(answer.tokens) == answer.start.max_tokens:
            self._end(answer, "length")

    def _text_of(self, answer: _Answer, token: int) -> str:
        opens_calls = token == self._tokenizer.call_list_id and answer.asked.chat and answer.asked.chat.tools
        data = self._spelling(token) if opens_calls else self._tokenizer.token_bytes(token)
        if answer.thought == "optional" and len(answer.tokens) == 1 and data == THOUGHT_START.encode():
            answer.phase = "thought"
        elif answer.phase == "thought" and data == THOUGHT_END.encode():
            answer.phase = "gap"
        elif answer.phase == "gap" and data.strip():
            answer.phase = "answer"
        return answer.text.push(data, may_stop=answer.phase == "answer")

    def _spelling(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) or self._tokenizer.piece(token).encode()

    def _spellings(self, logprobs: list[messages.TokenLogprobs]) -> dict[int, bytes]:
        named = {token for each in logprobs for token in (each.token, *dict(each.top))}
        return {token: self._spelling(token) for token in named}

    def _emit(self, answer: _Answer, piece: str, logprobs: messages.TokenLogprobs | None = None) -> None:
        answer.pieces.append(piece)
        if not answer.asked.stream or not (piece or logprobs):
            return
        text = self._gathered.setdefault(answer.asked.request, messages.Text(answer.asked.request, ""))
        text.text += piece
        text.logprobs += [logprobs] if logprobs else []
        if len(answer.tokens) == 1 or not answer.asked.chat:
            self._send_gathered()

    def _send_gathered(self) -> None:
        for text in self._gathered.values():
            text.spellings = self._spellings(text.logprobs)
            self._channel.send(SUPERVISOR, text)
            self._sent_at = time.perf_counter()
        self._gathered.clear()

    def _end(self, answer: _Answer, reason: FinishReason) -> None:
        answer.finish_reason = reason
        if answer.compiling:
            answer.compiling.cancel()
            self._finish(messages.Ended(answer.asked.request, None))
            return
        wants_hash = answer.asked.state_hash and reason != "cancelled"
        self._channel.send(PRIMARY, messages.End(answer.asked.request, len(answer.tokens), wants_hash))
        self._emit(answer, answer.text.finish())

    def _finish(self, ended: messages.Ended) -> None:
        answer = self._answers.pop(ended.request, None)
        if answer is None or answer.finish_reason is None:  # the primary refused it while End was on its way
            return
        self._send_gathered()
        done = messages.Done(
            request=ended.request,
            text="".join(answer.pieces),
            tokens=answer.tokens,
            finish_reason=answer.finish_reason,
            prompt_tokens=len(answer.start.tokens),
            cached_tokens=ended.cached_tokens,
            lookups=ended.lookups,
            state_hash=ended.state_hash,
            logprobs=None if answer.asked.params.logprobs is None else answer.logprobs,
            spellings=self._spellings(answer.logprobs) if answer.asked.chat else {},
            stop=answer.stop,
            thought=answer.thought,
            first_token_s=answer.first_token_s,
            last_token_s=answer.last_token_s,
        )
        self._channel.send(SUPERVISOR, done)
