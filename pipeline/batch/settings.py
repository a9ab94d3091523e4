"""The settings that a job's results depend on, and what a change of them means for a resume."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec

from strata.pipeline.batch.outputs.result_rows import Written
from strata.pipeline.batch.state import JobState
from strata.pipeline.batch.task import Task
from strata.pipeline.config import Config
from strata.workers.request import RAW_MAX_TOKENS, SamplingParams

Settings = dict[str, Any]  # by dotted key

MAX_TOKENS, CONTEXT = "sampling.max_tokens", "model.context"

_SHOWN_CHARACTERS = 120


def settings_of(config: Config, task: Task) -> Settings:
    return _config_settings(config) | task.settings


def sampling_settings(sampling: SamplingParams) -> Settings:
    values = msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(sampling)))
    return {f"sampling.{key}": value for key, value in values.items()}


def inherited(state: JobState, config: Config) -> Settings:
    """The job's own values for the keys that the config leaves open, whatever the defaults are today."""
    now = _config_settings(config) | {"job.data": config.job.data or None}
    # An automatic context stays automatic. It was the most that fitted then, and may not fit today.
    own = _in_effect(state) | {CONTEXT: state.settings.get(CONTEXT)}
    return {
        key: value for key, value in own.items() if key in now and _is_open(now[key]) and not _is_open(value)
    }


def with_least_context(state: JobState, resolved: Settings) -> JobState:
    """Keeps the smallest context under which rows ran, so that a larger one reruns all that met it."""
    if CONTEXT not in resolved or resolved[CONTEXT] >= state.resolved.get(CONTEXT, math.inf):
        return state
    return msgspec.structs.replace(state, resolved=state.resolved | {CONTEXT: resolved[CONTEXT]})


def is_same(state: JobState, now: Settings) -> bool:
    """Whether a new job would get the settings of this one."""
    in_effect = _in_effect(state)
    return all(value in (state.settings.get(key), in_effect.get(key), "auto") for key, value in now.items())


def changes(state: JobState, now: Settings) -> list[str]:
    """The changes that refuse a resume. `Limits` judges those of max_tokens and the context."""
    # A key that is newer than the job had its default.
    before = _config_settings(Config()) | _in_effect(state)
    return [
        _describe(key, before.get(key), value)
        for key, value in now.items()
        if value != before.get(key) and key not in (MAX_TOKENS, CONTEXT)
    ]


@dataclass(frozen=True)
class Limits:
    """A resume's max_tokens and context, beside those under which the finished rows ran."""

    changed: Settings
    before: Settings

    @classmethod
    def of(cls, state: JobState, now: Settings) -> "Limits":
        before = _in_effect(state)
        given = {key: now[key] for key in (MAX_TOKENS, CONTEXT) if not _is_open(now[key])}
        return cls({key: value for key, value in given.items() if value != before.get(key)}, before)

    def reruns(self, row: Written, own_max_tokens: int | None) -> bool:
        """Whether the row met a limit that is now higher."""
        if row.error == "context_length_exceeded":
            context = self.before.get(CONTEXT)
            return bool(self.changed.get(CONTEXT, 0) > (0 if _is_open(context) else context))
        if not row.cut_off:
            return False
        max_tokens = own_max_tokens or self.before.get(MAX_TOKENS)
        if row.completion_tokens == (max_tokens or RAW_MAX_TOKENS):
            return not own_max_tokens and bool(self.changed.get(MAX_TOKENS, 0) > row.completion_tokens)
        return bool(self.changed.get(CONTEXT, 0) > row.prompt_tokens + row.completion_tokens)

    def broken_by(self, row: Written, own_max_tokens: int | None) -> str | None:
        """The change under which this row could not have become so long."""
        lengths = {
            MAX_TOKENS: 0 if own_max_tokens else row.completion_tokens,
            CONTEXT: row.prompt_tokens + row.completion_tokens,
        }
        for key, length in lengths.items():
            if length > self.changed.get(key, math.inf):
                return _describe(key, self.before.get(key), self.changed[key])
        return None


def _config_settings(config: Config) -> Settings:
    return {
        CONTEXT: config.model.context,
        "model.kv": config.model.kv,
        "planner.route_prior": config.planner.route_prior,
        "job.state_hash": config.job.state_hash,
        **sampling_settings(config.sampling),
    }


def _in_effect(state: JobState) -> Settings:
    return state.settings | {
        key: value for key, value in state.resolved.items() if _is_open(state.settings.get(key))
    }


def _is_open(value: object) -> bool:
    return value is None or value == "auto"


def _describe(key: str, before: object, now: object) -> str:
    old, new = (
        "not set" if value is None else msgspec.json.encode(value).decode() for value in (before, now)
    )
    return f"{key} has changed" if len(old + new) > _SHOWN_CHARACTERS else f"{key} was {old} and is now {new}"
