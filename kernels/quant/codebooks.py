"""The tables of the IQ and FP4 formats, taken from the gguf package and packed for formats_codebook.h."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant import formats
from strata.kernels.quant.formats import Format


@dataclass(frozen=True)
class Codebook:
    levels: NDArray[np.int8]  # 16 codes, by level number
    entries: NDArray[np.uint32]  # the grid as level numbers; empty if the format has none
    entry_weights: int = 0

    def gpu_entries(self) -> NDArray[np.uint32]:
        """An entry of four weights has room for their levels, which saves a GPU a second lookup."""
        if self.entry_weights != 4:
            return self.entries
        return self.levels[self.entries.view(np.uint8)].view(np.uint32)


def levels(kind: Format) -> NDArray[np.int64]:
    """The 16 codes of a 4-bit format."""
    return np.array(_tables(formats.IQ4_NL if kind == formats.IQ4_XS else kind).kvalues, np.int64)


def grid(kind: Format) -> NDArray[np.int64]:
    """[index][4 or 8 weights], without signs"""
    tables = _tables(kind)
    tables.init_grid()
    return np.array(tables.grid, np.int64).reshape(tables.grid_shape)


@functools.cache
def codebooks() -> dict[Format, Codebook]:
    books = {
        kind: Codebook(levels(kind).astype(np.int8), np.empty(0, np.uint32))
        for kind in (formats.MXFP4, formats.NVFP4, formats.IQ4_NL, formats.IQ4_XS)
    }
    for kind in (formats.IQ3_S, formats.IQ3_XXS, formats.IQ2_S, formats.IQ2_XS, formats.IQ2_XXS):
        values = np.unique(grid(kind))
        books[kind] = _packed(grid(kind), values, -values)
    for kind in (formats.IQ1_M, formats.IQ1_S):
        values = np.unique(grid(kind))
        books[kind] = _packed(grid(kind), 8 * values + 1, 8 * values - 1)
    return books


def _packed(points: NDArray[np.int64], unsigned: NDArray[np.int64], signed: NDArray[np.int64]) -> Codebook:
    """`unsigned` and `signed` are the codes of the distinct values, without the sign bit and with it."""
    codes = np.zeros(16, np.int8)
    codes[: 2 * len(unsigned)] = np.stack([unsigned, signed], axis=1).ravel()
    numbers = 2 * np.searchsorted(np.unique(points), points)
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: points.shape[1]]
    return Codebook(codes, (numbers << shifts).sum(axis=1).astype(np.uint32), points.shape[1])


def _tables(kind: Format) -> Any:
    from gguf import quants  # slow to import, and most processes run no kernels

    return getattr(quants, kind.name)
