"""A request, as it travels from Python, a batch row, the chat or HTTP to the router."""

from collections.abc import Iterator
from datetime import date
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field, structs

from strata.kernels.abi import MAX_ALTERNATIVES
from strata.model.text.chat import Json, Tool
from strata.shm.errors import InputError

RAW_MAX_TOKENS = 256  # the default for raw text and ids, whose continuation may never end
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_DEPTH = 100

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Stop = Annotated[str, Meta(min_length=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]


class SamplingParams(Struct, frozen=True, forbid_unknown_fields=True):
    """How an answer's tokens are sampled, and when it ends. This is also the config's table [sampling].

    What is None comes from the config, else from the model, and else is off.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    stop: _Stop | list[_Stop] | None = None
    stop_ids: list[_Count] | None = None
    ignore_eos: bool | None = None
    top_k: _Count | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Bias | None = None
    frequency_penalty: _Bias | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")], _Bias] | None = None  # by token id
    logprobs: Alternatives | None = None  # how many alternatives to report beside each token's own

    def given(self) -> Json:
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def over(self, defaults: Self) -> Self:
        return structs.replace(defaults, **self.given())

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Request(Struct, kw_only=True, omit_defaults=True):
    """It has either `prompt` or `messages`."""

    prompt: str | list[int] | None = None  # raw text to continue, or token ids
    messages: list[Json] | None = None  # in OpenAI's form
    sampling: SamplingParams = field(default_factory=SamplingParams)

    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # the one that must be called, once
    parallel_calls: bool = True
    schema: Json | None = None  # that the content must fit
    strict_schema: bool = True  # otherwise keywords that cannot be enforced are passed over

    thinking: bool | None = None
    effort: str | None = None  # none, minimal, low, medium, high, xhigh or max
    reasoning_budget: _Count | None = None  # in tokens
    template_variables: Json = {}
    answer_start: str = ""  # the answer continues this text
    today: date | None = None  # as the chat template prints it

    suffix: str | None = None  # the answer fills the gap between `prompt` and this text
    prompt_logprobs: Alternatives | None = None
    prompt_only: bool = False  # nothing is generated
    state_hash: bool | None = None
    explain_cache: bool = False  # whether a Notice says where the prompt diverges from earlier ones


def nested_levels(*values: object) -> Iterator[list[Any]]:
    """The dicts and lists in JSON values, level by level. It raises past MAX_DEPTH."""
    level = [each for each in values if isinstance(each, dict | list)]
    for _ in range(MAX_DEPTH):
        yield level
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in contents for item in items if isinstance(item, dict | list)]):
            return
    raise too_deep()


def too_deep() -> InputError:
    return InputError(f"the request is nested more than {MAX_DEPTH} levels deep")
