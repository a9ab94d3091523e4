"""One answer as it grows: its tokens, what they parse to, and when it ends."""

import time

import msgspec

from strata.model.text.chat import Delta, join_deltas
from strata.model.text.formats import PLAIN
from strata.model.text.parser import Parser
from strata.model.text.tokenizer import Tokenizer
from strata.workers import messages
from strata.workers.router.preparer import Prepared

_MAX_CONTINUATIONS = 3  # a model may open its reasoning again after it was closed


class Answer:
    """The router may write tokens into an answer itself, to close the reasoning. It then ends the request at
    the primary and starts it again, with the answer so far as part of the prompt."""

    def __init__(self, prepared: Prepared, tokenizer: Tokenizer, arrived_at: float) -> None:
        self.prepared, self._start = prepared, prepared.start
        self._tokenizer, self._arrived_at = tokenizer, arrived_at
        chat_format = tokenizer.format if prepared.is_chat else PLAIN
        self._bytes_of = tokenizer.answer_bytes if prepared.is_chat else tokenizer.token_bytes
        self._parser = Parser(chat_format, prepared.parser, prepared.start.params.stop_strings)
        self._stop_ids = set(prepared.start.stop_ids)

        self.finish_reason: messages.FinishReason | None = None
        self.is_generating = False  # whether the primary's tokens count: from Start to End
        self.prompt_logprobs: list[messages.TokenLogprobs] | None = None
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []
        self._logprobs: list[messages.TokenLogprobs] = []
        self._stop: str | int | None = None
        self._reasoning_tokens = self._continuations = 0
        self._sampled = 0  # tokens from the primary since the last Start
        self._endings: list[messages.Ended] = []  # one for each Start
        self._reported_deltas = self._reported_logprobs = 0
        self._started_s = self._first_token_s = self._last_token_s = 0.0

    @property
    def length(self) -> int:
        return len(self._tokens)

    def start(self) -> messages.Start:
        """The message that starts the answer, or continues it."""
        self.is_generating, self._sampled = True, 0
        now_s = time.perf_counter() - self._arrived_at
        self._started_s = self._started_s or now_s
        return msgspec.structs.replace(
            self._start,
            tokens=self._start.tokens + self._tokens,
            max_tokens=self._start.max_tokens - self.length,
            answered=self.length,
            age_s=now_s - self._started_s,
        )

    def end(self) -> messages.End:
        self.is_generating = False
        wants_hash = self.prepared.state_hash and self.finish_reason in ("stop", "length")
        return messages.End(self._start.request, self._sampled, wants_hash)

    def take(self, sampled: messages.Token) -> bool:
        """Returns whether the primary should go on."""
        self._last_token_s = time.perf_counter() - self._arrived_at
        self._first_token_s = self._first_token_s or self._last_token_s
        self._sampled += 1
        if sampled.token in self._stop_ids:
            is_models_own = sampled.token not in (self._start.params.stop_ids or [])
            if is_models_own and self._continue_with(self._parser.continuation()):
                return False
            self._tokens.append(sampled.token)
            self._logprobs += [sampled.logprobs] if sampled.logprobs else []
            self.finish("stop", sampled.token)
            return False
        self._append(sampled.token, sampled.logprobs)
        if self._parser.stop:
            self.finish("stop", self._parser.stop)
        elif self.length == self._start.max_tokens:
            self.finish("length")
        elif self._is_past_budget():
            return not self._continue_with(self._parser.closing())
        return self.finish_reason is None

    def finish(self, reason: messages.FinishReason, stop: str | int | None = None) -> None:
        self._deltas += self._parser.finish(cut_off=not isinstance(stop, int))
        self.finish_reason, self._stop = reason, self._parser.stop or stop
        if self._parser.stop and reason == "length":  # the stop string was in text that the parser held back
            self.finish_reason = "stop"

    def add_ending(self, ended: messages.Ended) -> None:
        self._endings.append(ended)

    def set_scores(self, scored: messages.Scored) -> None:
        first, *others = self._start.tokens
        tops = scored.top or [[] for _ in others]
        scores = map(messages.TokenLogprobs, others, scored.logprobs, tops)
        self.prompt_logprobs = [messages.TokenLogprobs(first, None, []), *scores]

    def admitted(self) -> messages.Update:
        return messages.Update(
            self._start.request,
            prompt_tokens=len(self._start.tokens),
            prompt_logprobs=self.prompt_logprobs,
            spellings=self._spellings(self.prompt_logprobs or []),
        )

    def update(self) -> messages.Update | None:
        """What is new since the last one."""
        deltas = self._deltas[self._reported_deltas :]
        # An end token adds no text, so its log-probability is only in the result.
        logprobs = self._logprobs[self._reported_logprobs : -1 if isinstance(self._stop, int) else None]
        self._reported_deltas += len(deltas)
        self._reported_logprobs += len(logprobs)
        if not deltas and not logprobs:
            return None
        spellings = self._spellings(logprobs)
        return messages.Update(self._start.request, _merged(deltas), logprobs=logprobs, spellings=spellings)

    def result(self) -> messages.Result:
        assert self.finish_reason is not None
        reasoning, content, calls = join_deltas(self._deltas)
        params, endings = self._start.params, self._endings or [messages.Ended(self._start.request, None)]
        usage = messages.Usage(
            prompt_tokens=len(self._start.tokens),
            completion_tokens=self.length,
            cached_tokens=endings[0].cached_tokens,
        )
        return messages.Result(
            text=content,
            reasoning=reasoning,
            tool_calls=calls,
            tokens=self._tokens,
            finish_reason=self.finish_reason,
            stop=self._stop,
            usage=usage,
            reasoning_tokens=self._reasoning_tokens,
            lookups=sum((each.lookups for each in endings), messages.Lookups()),
            seed=params.seed if params.temperature else None,
            logprobs=None if params.logprobs is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            spellings=self._spellings(self._logprobs + (self.prompt_logprobs or [])),
            state_hash=endings[-1].state_hash,
            drafted=sum(each.drafted for each in endings),
            accepted=sum(each.accepted for each in endings),
            queued_s=self._started_s + endings[0].queued_s,
            first_token_s=self._first_token_s,
            last_token_s=self._last_token_s,
        )

    def _append(self, token: int, logprobs: messages.TokenLogprobs | None) -> None:
        was_reasoning = self._parser.in_reasoning
        self._tokens.append(token)
        self._logprobs += [logprobs] if logprobs else []
        self._deltas += self._parser.push(self._bytes_of(token))
        self._reasoning_tokens += was_reasoning or self._parser.in_reasoning

    def _is_past_budget(self) -> bool:
        budget, parser = self.prepared.reasoning_budget, self._parser
        return (
            budget is not None and self.length >= budget and parser.in_reasoning and not parser.in_character
        )

    def _continue_with(self, text: str) -> bool:
        """Writes the text into the answer, unless that leaves the model no room to go on."""
        tokens = self._tokenizer.encode_answer(text) if text else []
        has_room = self.length + len(tokens) < self._start.max_tokens
        if not tokens or not has_room or self._continuations == _MAX_CONTINUATIONS:
            return False
        self._continuations += 1
        wants_logprobs = self._start.params.logprobs is not None
        for token in tokens:
            self._append(token, messages.TokenLogprobs(token, 0.0, []) if wants_logprobs else None)
        return True

    def _spellings(self, logprobs: list[messages.TokenLogprobs]) -> dict[int, bytes]:
        named = {token for each in logprobs for token in (each.token, *dict(each.top))}
        return {token: self._tokenizer.spelling(token) for token in named}


def _merged(deltas: list[Delta]) -> list[Delta]:
    merged: list[Delta] = []
    for delta in deltas:
        if merged and merged[-1].kind == delta.kind != "call":
            delta = Delta(delta.kind, merged.pop().text + delta.text)
        merged.append(delta)
    return merged
