"""Reads the C++ declarations that Python shares with the native code.

A header takes part by saying "Python reads this header" in a comment. Its integer constants, enums and
structs of plain data are read; methods, templates and classes are passed over. Every function that a .cpp
file defines with EXPORT is read too.

The build runs this file, and compiles its output into each library. So the compiler confirms every size,
offset and value, and a library can be told from one that was built from other headers. For that reason the
file imports only the standard library.
"""

import ctypes
import re
import sys
import zlib
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent.parent
_MARK = "Python reads this header"
_SCALARS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "signed char": ctypes.c_int8,
    "u8": ctypes.c_uint8,
    "short": ctypes.c_int16,
    "u16": ctypes.c_uint16,
    "int": ctypes.c_int32,
    "unsigned": ctypes.c_uint32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
_DECLARATION = re.compile(
    r"^constexpr (?:int|u32|i64|u64) (?P<constants>[^;(]+=[^;]+);"
    r"|^enum (?P<enum>\w+)(?: : (?P<base>\w+))? \{(?P<members>[^}]*)\}"
    r"|(?<!>\n)^struct (?:alignas\((?P<alignment>\d+)\) )?(?P<struct>\w+) \{(?P<body>(?s:.*?))^\};",
    re.MULTILINE,
)
_MEMBER = re.compile(r"(?:alignas\((\d+)\) )?(?:const )?(signed char|\w+)(\**) (\w[^()]*)")
_FUNCTION_POINTER = re.compile(r"\w+ \(\*(\w+)\)\(.*\)")
_EXPORT = re.compile(r"^EXPORT (\w+\*?) (\w+)\(([^)]*)\) \{", re.MULTILINE)


class _NotPlainError(Exception):
    """The struct has a member that Python cannot lay out."""


class Declarations:
    def __init__(self, root: Path = _ROOT) -> None:
        self.constants: dict[str, int] = {}  # with the members of the enums
        self.enums: dict[str, dict[str, int]] = {}
        self.structs: dict[str, type[ctypes.Structure]] = {}
        self.facts: dict[str, int] = {}  # C++ expressions, and the values that Python takes them to have
        self._types = dict(_SCALARS)
        self._alignments: dict[str, int] = {}  # ctypes knows nothing of alignas
        paths = sorted([*root.glob("shm/*.h"), *root.glob("kernels/*/*.h")])
        self._texts = {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}
        self._seen: set[str] = set()
        self.headers = [name for name, text in self._texts.items() if _MARK in text]
        for name in self.headers:
            self._read(name)
        self._exports = [
            match.groups()
            for path in sorted(root.glob("kernels/*/*.cpp"))
            for match in _EXPORT.finditer(path.read_text("utf-8"))
        ]

    @property
    def functions(self) -> dict[str, tuple[Any, list[Any]]]:
        """The type of each exported function's result, and those of its arguments."""

        def kind(declaration: str) -> Any:
            return ctypes.c_void_p if "*" in declaration else self._types[declaration.split()[0]]

        return {
            name: (None if result == "void" else kind(result), [kind(p) for p in parameters.split(",") if p])
            for result, name, parameters in self._exports
        }

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr((self.facts, self._exports)).encode())

    def check_source(self) -> str:
        """C++ that compiles only if Python has read the headers as the compiler does."""
        lines = ["#include <cstddef>", *(f'#include "{name}"' for name in self.headers)]
        lines += [f"static_assert({expression} == {value});" for expression, value in self.facts.items()]
        return "\n".join([*lines, f"EXPORT u32 abi_fingerprint() {{ return {self.fingerprint}u; }}\n"])

    def _read(self, header: str) -> None:
        """Reads what it includes first, as the compiler would."""
        if header in self._seen:
            return
        self._seen.add(header)
        for included in re.findall(r'^#include "(.+)"', self._texts[header], re.MULTILINE):
            self._read(included)
        if header not in self.headers:
            return
        for match in _DECLARATION.finditer(re.sub(r"//.*|\n#.*", "", self._texts[header])):
            if match["constants"]:
                self._define(match["constants"], self.constants)
            elif match["enum"]:
                self._read_enum(match["enum"], match["base"] or "int", match["members"])
            else:
                try:
                    self._read_struct(match["struct"], int(match["alignment"] or 1), match["body"])
                except _NotPlainError:
                    continue

    def _evaluate(self, expression: str, scope: dict[str, int]) -> int:
        python = re.sub(r"sizeof\((\w+)\)", lambda name: str(ctypes.sizeof(self._types[name[1]])), expression)
        python = " ".join(python.replace("/", "//").replace("'", "_").split())
        return int(eval(python, {"__builtins__": {}}, self.constants | scope))

    def _define(self, definitions: str, scope: dict[str, int], prefix: str = "") -> None:
        for definition in definitions.split(","):
            name, expression = map(str.strip, definition.split("=", 1))
            scope[name] = self.facts[prefix + name] = self._evaluate(expression, scope)

    def _read_enum(self, name: str, base: str, body: str) -> None:
        members, value = self.enums.setdefault(name, {}), -1
        for member, expression in re.findall(r"(\w+)\s*(?:=([^,]+))?", body):
            value = self._evaluate(expression, {}) if expression else value + 1
            members[member] = self.constants[member] = self.facts[member] = value
        self._types[name] = _SCALARS[base]

    def _read_struct(self, name: str, alignment: int, body: str) -> None:
        constants: dict[str, int] = {}
        fields: list[tuple[str, Any]] = []
        facts, size = {}, 0

        def pad(multiple: int) -> None:
            nonlocal size
            if gap := -size % multiple:
                fields.append((f"_padding{size}", ctypes.c_uint8 * gap))
                size += gap

        for field, kind, field_alignment in self._members(name, body, constants):
            if field_alignment > ctypes.alignment(kind):
                pad(field_alignment)
            size += -size % field_alignment
            facts[f"offsetof({name}, {field})"], facts[f"sizeof({name}::{field})"] = size, ctypes.sizeof(kind)
            fields.append((field, kind))
            size += ctypes.sizeof(kind)
            alignment = max(alignment, field_alignment)
        pad(alignment)
        # Without slots, a misspelled field would become a Python attribute, and the kernel would read 0.
        struct: Any = type(name, (ctypes.Structure,), {"__slots__": (), "_fields_": fields, **constants})
        self.structs[name] = self._types[name] = struct
        self._alignments[name] = alignment
        self.facts |= facts | {f"sizeof({name})": ctypes.sizeof(struct)}

    def _members(self, struct: str, body: str, constants: dict[str, int]) -> list[tuple[str, Any, int]]:
        """Each data member's name, type and alignment."""
        while "{" in body:  # a method's body ends it, as a semicolon would
            body = re.sub(r"\{[^{}]*\}", ";", body)
        members = []
        for statement in filter(None, (" ".join(each.split()) for each in body.split(";"))):
            if constant := re.fullmatch(r"static constexpr \w+ (.*)", statement):
                self._define(constant[1], constants, f"{struct}::")
            elif pointer := _FUNCTION_POINTER.fullmatch(statement):
                members.append((pointer[1], ctypes.c_void_p, ctypes.alignment(ctypes.c_void_p)))
            elif member := _MEMBER.fullmatch(statement):
                stated, type_name, stars, declarators = member.groups()
                element = ctypes.c_void_p if stars else self._types.get(type_name)
                if element is None:
                    raise _NotPlainError
                alignment = ctypes.alignment(element)
                alignment = max(
                    alignment, int(stated or 1), 1 if stars else self._alignments.get(type_name, 1)
                )
                for declarator in declarators.split(","):
                    kind = element
                    for length in reversed(re.findall(r"\[(.+?)\]", declarator)):
                        kind = kind * self._evaluate(length, constants)
                    members.append((re.findall(r"\w+", declarator)[0], kind, alignment))
            elif "(" not in statement:
                raise _NotPlainError
        return members


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(Declarations().check_source())
