"""Tells the user how a job has read its input, before the model loads."""

import difflib
from collections.abc import Iterator

from strata.pipeline.batch.index import Index
from strata.pipeline.batch.records import key_name

_SHOWN_FIELDS = 100


def describe_input(index: Index) -> Iterator[str]:
    maker = index.maker
    if not maker.openai:
        roles = maker.roles(tuple(index.fields))
        if maker.task.template and (keys := [name for key, name in roles.keys.items() if key != "id"]):
            yield f"these fields set each row's options: {', '.join(keys)}; list any that is data in job.data"
        for name in roles.carried[:_SHOWN_FIELDS]:
            unused = maker.task.keys - roles.keys.keys()
            if near := difflib.get_close_matches(key_name(name), unused, n=1, cutoff=0.85):
                yield f'the field "{name}" is only carried to the results; did you mean "{near[0]}"?'
    if (row := index.first_broken) and row.error:
        count = f"{index.broken:,} of {index.total:,} rows cannot run"
        yield f"{count}; the first is row {row.number}, on line {row.line}: {row.error[1]}"
