"""An op, the buffers that it names, and how its values become the struct that a kernel reads."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from strata.kernels.graph.buffer import Buffer


class Runtime(Enum):
    """Values that only the back end knows. A traced op names one, and binding fills it in."""

    EXCHANGE = auto()
    ARENA = auto()
    EXPERT_CACHE = auto()
    EXPERT_OFFSETS = auto()
    EXPERT_LAYER = auto()  # the ExpertLayer of the op's own `layer`
    MAX_ENTRIES = auto()  # the batch's capacity times top_k
    ROUTE_PRIOR = auto()
    NGRAM_TILES = auto()
    SAMPLES = auto()
    LOGIT_BIAS = auto()
    TOKEN_SETS = auto()
    PAGE_STRIDE = auto()
    INDEX_STRIDE = auto()
    STATE_STRIDE = auto()


class Role(Enum):
    """The ops that give a program its structure. Their field `layer` counts layers of experts."""

    GATE = auto()  # ops between a gate and its experts may run beside those experts
    EXPERTS = auto()  # a stage may end after it


@dataclass(frozen=True, eq=False, kw_only=True)
class OpType:
    """All that the engine knows about one kind of op."""

    name: str  # the CPU libraries export record_<name>
    args: type[ctypes.Structure]
    modules: Callable[[Any, Any], Iterable[Any]]  # (args, Target) -> the CUDA Modules that it may launch
    launch: Callable[[Any, Any], None]  # (Launcher, args)
    reference: Callable[..., Any]  # the same maths in NumPy, which tests hold every back end to
    role: Role | None = None
    # Given a finished step: the ops that change if each layer is to predict the next layer's experts.
    predict: Callable[[list["Op"]], dict["Op", "Op"]] | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """`values` has the struct's fields: numbers, buffers, Runtime values, and dicts or lists for its parts.

    A field that is left out, or None, is zero. Anything that does not fit the struct raises at once.
    """

    type: OpType
    values: dict[str, Any]

    def __post_init__(self) -> None:
        _check(self.type.args, self.values, self.name)

    @property
    def name(self) -> str:
        return self.type.name

    def replace(self, **changes: Any) -> "Op":
        return Op(self.type, self.values | changes)

    def buffers(self) -> Iterator[Buffer]:
        return (value for value in _leaves(self.values) if isinstance(value, Buffer))

    def needs(self, value: Runtime) -> bool:
        return any(each is value for each in _leaves(self.values))

    def bind(self, address_of: Callable[[Buffer], int], supply: Callable[[Runtime], Any]) -> Any:
        """Returns the op's struct."""

        def fill(struct: Any, values: Mapping[str, Any]) -> Any:
            for name, value in values.items():
                if isinstance(value, Buffer | Runtime):
                    value = address_of(value) if isinstance(value, Buffer) else supply(value)
                if isinstance(value, list):
                    for index, part in enumerate(value):
                        fill(getattr(struct, name)[index], part)
                elif isinstance(value, dict):
                    fill(getattr(struct, name), value)
                elif value is not None:
                    setattr(struct, name, value)
            return struct

        return fill(self.type.args(), self.values)


def _leaves(value: Any) -> Iterator[Any]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from _leaves(item)
        else:
            yield item


@functools.cache
def _fields(struct: Any) -> dict[str, Any]:
    return dict(struct._fields_)


def _check(kind: Any, value: Any, path: str) -> None:
    if value is None or isinstance(value, Runtime):
        return
    if isinstance(value, dict) and issubclass(kind, ctypes.Structure):
        for name, item in value.items():
            if name not in _fields(kind):
                raise TypeError(f"{path}: {kind.__name__} has no field {name!r}")
            _check(_fields(kind)[name], item, f"{path}.{name}")
    elif isinstance(value, list) and issubclass(kind, ctypes.Array):
        if len(value) > kind._length_:
            raise TypeError(f"{path} has room for {kind._length_} items, not {len(value)}")
        for item in value:
            _check(kind._type_, item, path)
    elif isinstance(value, Buffer) != (kind is ctypes.c_void_p):
        raise TypeError(f"{path}: a pointer takes a buffer, and nothing else does")
    elif kind is not ctypes.c_void_p and kind(value).value != value and isinstance(value, int):
        raise TypeError(f"{path} cannot hold {value}")
