"""Checks request bodies, and reads the sampling parameters that all APIs share."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Struct

from strata.model.text.chat import Json
from strata.pipeline import display
from strata.pipeline.protocols.errors import bad_parameter, unsupported
from strata.shm.errors import InputError
from strata.workers.request import SamplingParams, nested_levels

T = TypeVar("T")

MAX_VALUES = 500_000
NO_LIMIT = 2**31 - 1  # as max_tokens: the answer may fill the context

_MAX_LOGGED = 100
_logged: set[str] = set()  # the unknown parameters that the log has named


class Body(Struct, kw_only=True):
    """Its fields are the parameters that are honoured. One that is in no list here is ignored and logged."""

    # Parameters that change no answer.
    harmless: ClassVar[set[str]] = {"model"}
    # Parameters that would change the answer and cannot be honoured, with the values that change nothing.
    refused: ClassVar[Mapping[str, list[Any]]] = {}

    @classmethod
    def read(cls, body: object) -> Self:
        if not isinstance(body, dict):
            raise InputError("the body must be a JSON object", "invalid_json")
        _check_size(body)
        values = {name: value for name, value in body.items() if value is not None}
        for name, value in values.items():
            if (allowed := cls.refused.get(name)) is None:
                if name not in cls.__struct_fields__ and name not in cls.harmless:
                    _log_once(name[:100])
            elif value not in allowed:
                other = f" other than {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
                raise unsupported(name, name + other)
        return read_part(values, cls, "")


class SamplingBody(Body, kw_only=True):
    """OpenAI's sampling parameters, with those that llama-server and vLLM add. The engine checks ranges."""

    frequency_penalty: float | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | list[tuple[int, float]] | None = None  # the list is llama-server's
    min_p: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = None  # llama-server's name for the next
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def sampling(self, max_tokens: int | None, logprobs: int | None = None) -> SamplingParams:
        """As in llama-server and vLLM, -1 means no limit, no top-k, or a random seed."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        bias = self.logit_bias
        return SamplingParams(
            frequency_penalty=self.frequency_penalty,
            ignore_eos=self.ignore_eos,
            logit_bias={str(token): amount for token, amount in bias} if isinstance(bias, list) else bias,
            logprobs=logprobs,
            max_tokens=NO_LIMIT if max_tokens == -1 else max_tokens,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            repetition_penalty=first_given(self.repetition_penalty, self.repeat_penalty),
            seed=None if self.seed in (None, -1) else (self.seed or 0) % 2**63,  # OpenAI's may be negative
            stop=None if stops is None else [stop for stop in stops if stop],
            stop_ids=self.stop_token_ids,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
        )


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def read_part(value: object, kind: type[T], path: str) -> T:
    """`path` says where the value lies in the body, for the error."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`key` in ", "").partition(" - at `$")
        place = (path + place.rstrip("`")).lstrip(".")
        missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
        parameter = place or (missing[1] if missing else None)
        raise bad_parameter(parameter, f"{place or 'the body'}: {problem[:300]}") from None


def too_many_values() -> InputError:
    return InputError(f"the request has more than {MAX_VALUES} JSON values")


def _check_size(body: Json) -> None:
    count = 0
    for containers in nested_levels(body):
        if (count := count + sum(map(len, containers))) > MAX_VALUES:
            raise too_many_values()


def _log_once(name: str) -> None:
    if name not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(name)
        display.say(f"ignoring the unknown parameter {name!r}")
