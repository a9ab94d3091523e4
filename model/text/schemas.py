"""Reads JSON Schemas: what a value may be, once references, unions and intersections are resolved."""

import itertools
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from strata.model.text.chat import Json

# The string formats that llguidance checks. By the standard, any other is only a remark.
CHECKED_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
# Keywords that say nothing of which values fit.
_REMARKS = {
    *("$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description"),
    *("discriminator", "examples", "readOnly", "title", "writeOnly", "contentEncoding", "contentMediaType"),
}
_SUBSCHEMAS = {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
_NAMED_SUBSCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_MAX_VARIANTS, _MAX_DEPTH = 256, 32
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed_values(variant: Json) -> list[Any] | None:
    values = [variant["const"]] if "const" in variant else variant.get("enum")
    return values if isinstance(values, list) else None


def types_of(variant: Json) -> list[str]:
    """Empty if the schema does not say."""
    if declared := variant.get("type"):
        return list(map(str, declared)) if isinstance(declared, list) else [str(declared)]
    return list(dict.fromkeys(map(type_name, listed_values(variant) or [])))


def properties_of(variant: Json) -> tuple[Json, set[str]]:
    """An object's properties, and the names of those that it must have."""
    properties, required = variant.get("properties"), variant.get("required")
    names = list(map(str, required)) if isinstance(required, list) else []
    known = properties if isinstance(properties, dict) else {}
    return known | {name: {} for name in names if name not in known}, set(names)


def parameter_types(schema: Json | None) -> dict[str, list[str]]:
    """The types that each parameter of a tool may have. The key "" stands for any other parameter.

    Where strings mix with other types, each string of an enum counts as a type too, in quotes.
    """
    root = schema or {}
    types: dict[str, list[str]] = {}
    for variant in variants(root, root):
        others = variant.get("additionalProperties")
        for name, value in (properties_of(variant)[0] | ({"": others} if others else {})).items():
            found = variants(value, root)
            named = {*types.get(name, []), *(kind for each in found for kind in types_of(each))}
            if len(named) > 1:
                listed = (word for each in found for word in listed_values(each) or [])
                named |= {f'"{word}"' for word in listed if isinstance(word, str)}
            types[name] = sorted(named)
    return types


def variants(schema: object, root: Json, followed: tuple[str, ...] = ()) -> list[Json]:
    """Schemas without a reference or a union at their top, of which a value must fit one.

    What cannot be merged into a variant stays in its `allOf`.
    """
    if not isinstance(schema, dict) or schema.get("not") in ({}, True):
        return [] if schema is False or isinstance(schema, dict) else [{}]
    own = {key: value for key, value in schema.items() if key not in _REMARKS}
    factors = []
    if isinstance(reference := own.get("$ref"), str) and len(followed) < _MAX_DEPTH:
        if reference in followed:  # a union that contains itself gains nothing by it
            return []
        if (target := _referred(reference, root)) is not None:
            factors.append(variants(target, root, (*followed, own.pop("$ref"))))
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(own.get(key), list):
            parts = [variants(part, root, followed) for part in own.pop(key)]
            factors += parts if key == "allOf" else [list(itertools.chain(*parts))]
    found = [own]
    for factor in factors:
        if len(found) * len(factor) > _MAX_VARIANTS:
            return [{"allOf": [schema]}]
        found = [both for pair in itertools.product(found, factor) if (both := _merged(*pair)) is not None]
    return found


def for_grammar(schema: object, root: Json) -> Json:
    """A part of `root` as a schema that stands alone, in terms that llguidance knows."""
    if schema is root:
        return {"allOf": [False]} if (whole := _rewritten(root, root, str)) is False else whole
    references = []

    def into_root(reference: str) -> str:
        references.append(reference)
        return "#/$defs/root" + reference[1:] if reference.startswith("#") else reference

    part = _rewritten(schema, root, into_root)
    part = part if isinstance(part, dict) else {"allOf": [part]}
    return part | {"$defs": {"root": _rewritten(root, root, into_root)}} if references else part


def _referred(reference: str, root: Json) -> object:
    target: object = root if reference == "#" or reference.startswith("#/") else None
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _merged(first: Json, second: Json) -> Json | None:
    """What fits both, or None if their types exclude each other."""
    both = dict(first)
    for key, value in second.items():
        mine = both.setdefault(key, value)
        if mine == value:
            continue
        if key == "type":
            both[key] = _common_types(types_of(first), types_of(second))
            if not both[key]:
                return None
        elif key in ("required", "allOf") and isinstance(mine, list) and isinstance(value, list):
            both[key] = mine + [each for each in value if each not in mine]
        elif key == "properties" and isinstance(mine, dict) and isinstance(value, dict):
            shared = {name: {"allOf": [mine[name], value[name]]} for name in mine if name in value}
            both[key] = mine | value | shared
        else:
            both["allOf"] = [{"allOf": both.get("allOf", [{}])}, {key: value}]
    return both


def _common_types(first: list[str], second: list[str]) -> list[str]:
    def widened(types: list[str]) -> set[str]:
        return {*types, *["integer"] * ("number" in types)}

    return sorted(widened(first) & widened(second))


def _rewritten(schema: Any, root: Json, move: Callable[[str], str]) -> Any:
    """The same set of values. `move` gives each reference its new target."""
    if isinstance(schema, list):
        return [_rewritten(each, root, move) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):
        return False
    result = {}
    for key, value in without_property_names(schema, root).items():
        if key == "oneOf" and "anyOf" not in schema and _is_discriminated(value, root):
            result["anyOf"] = _rewritten(value, root, move)
        elif key in _SUBSCHEMAS:
            result[key] = _rewritten(value, root, move)
        elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            result[key] = {name: _rewritten(each, root, move) for name, each in value.items()}
        elif key == "$ref" and isinstance(value, str):
            result[key] = move(value)
        elif key not in _REMARKS and (key != "format" or str(value) in CHECKED_FORMATS):
            result[key] = value
    return result


def _is_discriminated(branches: object, root: Json) -> bool:
    """Whether a required property tells the branches apart. llguidance cannot see that through references."""
    if not isinstance(branches, list):
        return False
    objects = [properties_of(each) for branch in branches for each in variants(branch, root)]

    def tells_apart(name: str) -> bool:
        lists = [listed_values(each) for known, _ in objects for each in variants(known[name], root)]
        words = [repr(word) for listed in lists for word in listed or []]
        return None not in lists and len(words) == len(set(words))

    return bool(objects) and any(map(tells_apart, set.intersection(*(required for _, required in objects))))


def without_property_names(schema: Json, root: Json) -> Json:
    """llguidance lacks `propertyNames`, but its usual forms can be said in other words."""
    if "propertyNames" not in schema or len(found := variants(schema["propertyNames"], root)) != 1:
        return schema
    names = {key: value for key, value in found[0].items() if (key, value) != ("type", "string")}
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    if not names:
        return rest
    if len(names) == 1 and not schema.keys() & {"properties", "patternProperties"}:
        values, closed = schema.get("additionalProperties", {}), rest | {"additionalProperties": False}
        if (listed := listed_values(names)) is not None:
            return closed | {"properties": dict.fromkeys(map(str, listed), values)}
        if isinstance(pattern := names.get("pattern"), str):
            return closed | {"patternProperties": {pattern: values}}
    return schema
