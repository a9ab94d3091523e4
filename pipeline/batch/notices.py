"""Tells the user how a job has read its input and which settings it uses."""

import difflib
from collections.abc import Iterator

from strata.pipeline.batch.index import Index
from strata.pipeline.batch.keys import EVERYDAY_KEYS, KEYS
from strata.pipeline.batch.records import key_name
from strata.pipeline.batch.settings import CONTEXT, MAX_TOKENS, Settings

_SHOWN_FIELDS = 100
_SHOWN_SETTINGS = ("sampling.temperature", MAX_TOKENS, CONTEXT)


def describe_input(index: Index) -> Iterator[str]:
    """Before the model loads, while someone may still be watching."""
    maker = index.maker
    if not maker.openai:
        roles = maker.roles(tuple(index.fields))
        if maker.task.template and (keys := [name for key, name in roles.keys.items() if key != "id"]):
            yield f"these fields set each row's options: {', '.join(keys)}; list any that is data in job.data"
        used = maker.task.template.fields if maker.task.template else frozenset()
        unused = maker.task.keys - roles.keys.keys()
        for name in roles.carried[:_SHOWN_FIELDS]:
            key = key_name(name)
            if key in EVERYDAY_KEYS - maker.task.data - used:
                yield f'the field "{name}" is data; to make it each row\'s {key}, list it in job.keys'
            elif key not in KEYS and (near := difflib.get_close_matches(key, unused, n=1, cutoff=0.85)):
                yield f'the field "{name}" is only carried to the results; did you mean "{near[0]}"?'
    if (row := index.first_broken) and row.error:
        count = f"{index.broken:,} of {index.total:,} rows cannot run"
        yield f"{count}; the first is row {row.number}, on line {row.line}: {row.error[1]}"


def describe_settings(index: Index, inherited: Settings, resolved: Settings) -> Iterator[str]:
    """Once the engine has said how it samples."""
    if shown := [f"{key} = {value}" for key, value in inherited.items() if key in _SHOWN_SETTINGS]:
        yield f"the job keeps what it began with: {', '.join(shown)}"
    has_own = "temperature" in index.maker.roles(tuple(index.fields)).keys
    if index.rows > index.records and resolved.get("sampling.temperature") == 0 and not has_own:
        yield "sampling is greedy, so the samples of a record are all the same; set sampling.temperature"
