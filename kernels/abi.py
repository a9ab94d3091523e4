"""The structs, enums and constants of the headers, under their C++ names. See headers.py.

A struct is a ctypes.Structure, an enum is an IntEnum, and an enum's members are also plain constants.
"""

import ctypes
from enum import IntEnum
from typing import Any

import numpy as np

from strata.kernels.headers import Declarations

DECLARATIONS = Declarations()

# The constants that are used most widely, so that type checks know them as integers.
PAGE: int
BLOCK: int
PAGE_BLOCKS: int
SPAN: int
TILE_ROWS: int
SMALL_BATCH_ROWS: int
MAX_LOGITS_ROWS: int
MAX_DRAFTS: int
MAX_ALTERNATIVES: int
MAX_HELPERS: int
ACTIVATION_BLOCK_BYTES: int
TIERS: int


def __getattr__(name: str) -> Any:
    if name in DECLARATIONS.enums:
        globals()[name] = IntEnum(name, DECLARATIONS.enums[name])
    elif name in DECLARATIONS.structs or name in DECLARATIONS.constants:
        globals()[name] = (DECLARATIONS.structs | DECLARATIONS.constants)[name]
    else:
        raise AttributeError(f"no header that Python reads declares {name} as plain data")
    return globals()[name]


def dtype(kind: Any) -> np.dtype[Any]:
    """The NumPy type with the layout of a struct, or of one of its members."""
    if issubclass(kind, ctypes.Array):
        element = dtype(kind._type_)
        return np.dtype((element.base, (kind._length_, *element.shape)))
    if not issubclass(kind, ctypes.Structure):
        scalar: np.dtype[Any] = np.dtype(kind)
        return scalar
    members = {name: member for name, member, *_ in kind._fields_ if not name.startswith("_")}
    return np.dtype(
        {
            "names": list(members),
            "formats": [dtype(member) for member in members.values()],
            "offsets": [getattr(kind, name).offset for name in members],
            "itemsize": ctypes.sizeof(kind),
        }
    )
