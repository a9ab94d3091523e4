"""Turns what a user wrote into msgspec structs, with errors that name the key and what it takes."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from strata.shm.errors import InputError

S = TypeVar("S", bound=msgspec.Struct)


def convert(values: Mapping[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        root = inspect.type_info(kind)
        _explain(values, root, "", _homes(root))
        raise InputError(str(error)) from None


def _homes(root: inspect.Type) -> dict[str, str]:
    """Maps the bare name of each key in a nested table to its dotted key, for suggestions."""
    homes: dict[str, str] = {}
    for table in root.fields if isinstance(root, inspect.StructType) else ():
        for part in _alternatives(table.type):
            prefix = table.name
            if isinstance(part, inspect.ListType):
                part, prefix = part.item_type, f"{prefix}.0"
            if isinstance(part, inspect.StructType):
                homes |= {field.name: f"{prefix}.{field.name}" for field in part.fields}
    return homes


def _explain(value: object, kind: inspect.Type, key: str, homes: Mapping[str, str]) -> None:
    """Raises for the first key or value that does not fit. msgspec's own errors suggest nothing."""
    parts = _alternatives(kind)
    for part in parts:
        if isinstance(part, inspect.StructType) and isinstance(value, Mapping):
            _explain_table(value, part, f"{key}." if key else "", homes)
            return
        if isinstance(part, inspect.ListType) and isinstance(value, list) and _is_table(part.item_type):
            for index, item in enumerate(value):
                _explain(item, part.item_type, f"{key}.{index}", homes)
            return
    choices = [choice for part in parts if isinstance(part, inspect.LiteralType) for choice in part.values]
    words = [choice for choice in choices if isinstance(choice, str)]
    nearest = _nearest(value, words) if isinstance(value, str) else None
    hint = f'; did you mean "{nearest}"?' if nearest else ""
    raise InputError(f"{key} must be {_describe(kind)}, not {_show(value)}{hint}")


def _explain_table(
    values: Mapping[str, object], kind: inspect.StructType, prefix: str, homes: Mapping[str, str]
) -> None:
    annotations = {field.name: field.type for field in msgspec.structs.fields(kind.cls)}
    for name, value in values.items():
        if name not in annotations:
            raise _unknown_key(str(name), kind, prefix, homes)
        try:
            msgspec.convert(value, annotations[name])
        except msgspec.ValidationError:
            _explain(value, inspect.type_info(annotations[name]), prefix + name, homes)


def _unknown_key(name: str, kind: inspect.StructType, prefix: str, homes: Mapping[str, str]) -> InputError:
    keys = {field.name: prefix + field.name for field in kind.fields}
    if not prefix or name in homes:  # the key may just lack its table's header, or stand under another's
        keys = {**homes, **keys}
    if nearest := _nearest(name, keys):
        return InputError(f"unknown key {_show(prefix + name)}; did you mean {_show(keys[nearest])}?")
    valid = ", ".join(field.name for field in kind.fields)
    return InputError(f"unknown key {_show(prefix + name)}; the valid ones are {valid}")


def _nearest(word: str, candidates: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(candidates), n=1, cutoff=0.5)), None)


def _alternatives(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)


def _is_table(kind: inspect.Type) -> bool:
    return isinstance(kind, inspect.StructType)


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            return " or ".join(
                _describe(part) for part in kind.types if not isinstance(part, inspect.NoneType)
            )
        case inspect.LiteralType():
            return " or ".join(_show(value) for value in kind.values)
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            if kind.ge is None:
                return noun
            return (
                f"{noun} of at least {kind.ge}" if kind.le is None else f"{noun} from {kind.ge} to {kind.le}"
            )
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "a string that is not empty" if kind.min_length else "a string"
        case inspect.ListType():
            return f"a list (each item {_describe(kind.item_type)})"
        case _:
            return "a table of keys"


def _show(value: object) -> str:
    text = f'"{value}"' if isinstance(value, str) else repr(value)
    text = text.lower() if isinstance(value, bool) else text
    return text if len(text) <= 60 else f"{text[:57]}..."
