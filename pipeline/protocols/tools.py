"""The tools that a request offers, and what their schemas say of a parameter."""

import re
from dataclasses import dataclass, field
from typing import Any

from strata.pipeline.protocols.bodies import BadParameter

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    schema: dict[str, Any] | None
    strict: bool

    def parameters(self) -> dict[str, Any]:
        properties = (self.schema or {}).get("properties")
        return properties if isinstance(properties, dict) else {}

    def alternatives(self, parameter: str) -> list[dict[str, Any]]:
        """The parameter's schema, with its references followed and its unions taken apart."""
        found: list[dict[str, Any]] = []
        followed = set()
        pending = [self.parameters().get(parameter, {})]
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict):
                found.append({})
            elif isinstance(reference := schema.get("$ref"), str):
                if reference not in followed:
                    followed.add(reference)
                    pending.append(self._referred(reference))
            elif isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
                pending += union
            else:
                found.append(schema)
        return found

    def types(self, parameter: str) -> set[str]:
        """JSON Schema's names for what the parameter may be. Empty if the schema does not say."""
        return {name for schema in self.alternatives(parameter) for name in types_of(schema)}

    def _referred(self, reference: str) -> object:
        target: object = self.schema
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return target


@dataclass(frozen=True)
class Tools:
    offered: list[Tool] = field(default_factory=list)  # the model sees these
    required: bool = False
    only: str | None = None  # the one that must be called
    parallel: bool = True

    def __post_init__(self) -> None:
        names = set()
        for tool in self.offered:
            if not _NAME.fullmatch(tool.name):
                rule = "1 to 128 letters, digits or any of _ - . :"
                raise BadParameter("tools", f"the tool name {tool.name[:140]!r} must be {rule}")
            if tool.name in names:
                raise BadParameter("tools", f"two tools are named {tool.name}")
            names.add(tool.name)
        if self.only is not None and self.only not in names:
            raise BadParameter("tool_choice", f"tool_choice names {self.only[:140]!r}, which is not in tools")
        if self.required and not names:
            raise BadParameter("tool_choice", "tool_choice asks for a tool call, but there are no tools")

    def named(self, name: str) -> Tool:
        """A model may call a tool that does not exist. Its client should hear of that, and tell it."""
        return next((tool for tool in self.offered if tool.name == name), Tool(name, None, None, False))

    def for_template(self) -> list[dict[str, Any]]:
        functions = (
            {"name": t.name, "description": t.description, "parameters": t.schema} for t in self.offered
        )
        given = ({key: value for key, value in each.items() if value is not None} for each in functions)
        return [{"type": "function", "function": function} for function in given]


def types_of(schema: dict[str, Any]) -> list[str]:
    if declared := schema.get("type"):
        return list(map(str, declared)) if isinstance(declared, list) else [str(declared)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return list(map(type_name, values)) if isinstance(values, list) else []


def type_name(value: object) -> str:
    return _TYPE_NAMES[type(value)]
