"""What a model's trunk matrices need of the modules that multiply them."""

import functools
from dataclasses import replace

from strata.kernels.abi import MatmulArgs
from strata.kernels.cuda.modules import Target
from strata.kernels.quant.formats import FORMATS_BY_ID, Q3_K, Format


@functools.lru_cache(1)
def optional_features(target: Target) -> dict[str, bool]:
    """A model that needs none of these spends no registers on them."""
    products = [op.values for op in target.program.ops if op.type.args is MatmulArgs]
    return {
        "EPILOGUE": any(any(matrix["epilogue"].values()) for each in products for matrix in each["matrix"]),
        "HEADS": any(each["head_rows"] for each in products),
    }


@functools.lru_cache(1)
def trunk_formats(target: Target) -> tuple[Format, ...]:
    """One module takes them all: a model's layers mix them in many ways, and each module takes seconds."""
    ops = (op for op in target.program.ops if op.type.args is MatmulArgs)
    types = {matrix["type"] for op in ops for matrix in op.values["matrix"]}
    return tuple(map(trunk_format, sorted(types)))


def trunk_format(type_id: int) -> Format:
    """Named for the struct that reads it."""
    return replace(Q3_K, name="FoldedQ3_K") if type_id == Q3_K.id else FORMATS_BY_ID[type_id]
