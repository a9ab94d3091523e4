"""Checks request bodies. A parameter is honoured, known to change nothing, or refused by name."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from strata.shm.errors import InputError

S = TypeVar("S")

MAX_DEPTH = 100
MAX_VALUES = 500_000


class BadParameter(InputError):
    def __init__(self, parameter: str | None, message: str, code: str = "invalid_input") -> None:
        super().__init__(message, code)
        self.parameter = parameter


def unsupported(parameter: str, what: str | None = None) -> BadParameter:
    return BadParameter(parameter, f"{what or parameter} is not supported", "unsupported_parameter")


def read_body(body: object, kind: type[S], harmless: set[str], neutral: Mapping[str, list[Any]]) -> S:
    """`harmless` parameters change no answer. `neutral` ones change none at the values listed."""
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object", "invalid_json")
    check_size(body)
    known = {field.name for field in msgspec.structs.fields(kind)}  # type: ignore[arg-type]
    values = {name: value for name, value in body.items() if value is not None and name not in harmless}
    for name, value in values.items():
        if name in neutral and value not in neutral[name]:
            raise unsupported(name, f"{name} other than {msgspec.json.encode(neutral[name][0]).decode()}")
        if name not in neutral and name not in known:
            raise unsupported(name[:100], f"the parameter {name[:100]!r}")
    return read_part(values, kind, "")


def read_part(value: object, kind: type[S], path: str) -> S:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`key` in ", "").partition(" - at `$")
        place = (path + place.rstrip("`")).lstrip(".")
        missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
        parameter = place or (missing[1] if missing else None)
        raise BadParameter(parameter, f"{place or 'the body'}: {problem[:300]}") from None


def check_size(value: object) -> None:
    """Level by level, so that nothing later meets a depth that it cannot recurse into."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        if (count := count + sum(map(len, containers))) > MAX_VALUES:
            raise InputError(f"the request has more than {MAX_VALUES} JSON values")
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise InputError(f"the request is nested more than {MAX_DEPTH} levels deep")
