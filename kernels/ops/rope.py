"""Rotary position embedding: its frequencies, and the op that turns them into each row's angles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Trace
from strata.kernels.ops import reference

_MODULE = module("rope")


@dataclass(frozen=True)
class Yarn:
    """Stretches the context by `factor`: slow pairs turn that much slower, and fast ones stay as they are."""

    factor: float
    original_context: int
    beta_fast: float = 32  # a pair that turns more often than this in the original context is fast
    beta_slow: float = 1
    truncate: bool = True  # whether the ramp between the two starts and ends at whole pairs
    magnitude: float | None = None  # multiplies cos and sin; by default 1 + 0.1 ln(factor)

    @property
    def applied_magnitude(self) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1)) if self.magnitude is None else self.magnitude

    def slowdown(self, base: float, dims: int) -> NDArray[np.float64]:
        """The factor on each pair's frequency."""
        # Rounding to float32 hides the last bits of the logarithm, which vary with the machine.
        low, high = (
            float(np.float32(dims * math.log(self.original_context / (math.tau * turns), base) / 2))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dims - 1)
        ramp = np.clip((np.arange(dims // 2, dtype=np.float64) - low) / max(high - low, 1e-3), 0, 1)
        return 1 - ramp + ramp / self.factor


@dataclass(frozen=True)
class Rope:
    base: float
    dims: int
    adjacent_pairs: bool = False  # rotates (2i, 2i + 1) rather than (i, i + dims / 2)
    yarn: Yarn | None = None
    divisors: Buffer | None = None  # float32 [dims / 2]: each pair's frequency is divided by its own

    def turns_per_position(self) -> NDArray[np.float64]:
        pairs = self.dims // 2
        turns = 1 / (math.tau * _powers(self.base, np.arange(pairs) / pairs))
        if self.yarn:
            turns *= self.yarn.slowdown(self.base, self.dims)
        if self.divisors and self.divisors.content:
            turns /= self.divisors.content().view(np.float32)
        return turns


def rope_defines(rope: abi.Rope) -> dict[str, int]:
    """For a CUDA module that includes heads.cuh."""
    return {"ROPE_FIRST": rope.first, "ROPE_DIMS": rope.dims, "ADJACENT_PAIRS": rope.adjacent_pairs}


def rotation(ops: Trace, rope: Rope, shift: int = 0, head_dim: int = 0) -> dict[str, Any]:
    """The struct Rope, for an op that rotates each row as if it stood `shift` positions further on.

    A head's first dimensions turn or, given `head_dim`, its last.
    """

    def add_angles() -> Buffer:
        turns = ops.shared(rope, lambda: Buffer(Region.WEIGHTS, 4 * rope.dims, rope.turns_per_position))
        angles, magnitude = ops.scratch(4 * rope.dims), rope.yarn.applied_magnitude if rope.yarn else 1.0
        ops.add(ANGLES, turns=turns, angles=angles, pairs=rope.dims // 2, shift=shift, magnitude=magnitude)
        return angles

    angles = ops.shared((rope, shift, ops.drafts), add_angles) if rope.dims else None
    first = head_dim - rope.dims if head_dim else 0
    return {"angles": angles, "first": first, "dims": rope.dims, "adjacent_pairs": rope.adjacent_pairs}


def _powers(base: float, fractions: NDArray[np.float64]) -> NDArray[np.float64]:
    """base ** fractions, from square roots alone: those are the same on every machine, and `pow` is not."""
    powers = np.ones_like(fractions)
    for _ in range(52):
        base, (bits, fractions) = math.sqrt(base), np.divmod(2 * fractions, 1)
        powers[bits == 1] *= base
    return powers


def _launch(cuda: Launcher, args: abi.AnglesArgs) -> None:
    cuda.launch(_MODULE, "rope_angles", (cuda.rows, ceil(args.pairs, 32)), 32, args)


ANGLES = OpType(
    name="angles",
    args=abi.AnglesArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch,
    reference=reference.rope_angles,
)
