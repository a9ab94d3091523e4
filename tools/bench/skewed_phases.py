"""Synthetic phases, in which a few endpoints do most of the sending, and a few most of the receiving."""

import numpy as np

from strata.kernels.transfers.schedule import TRANSFER, Phase

_SMALLEST, _LARGEST = 4 << 10, 4 << 20  # about a row, and about an expert
_MOST_EXTRA_TARGETS = 3


def skewed_phase(
    endpoints: int, count: int, skew: float, seed: int, multicast: float = 0.0, dependent: float = 0.0
) -> Phase:
    """An endpoint of rank r is chosen in proportion to r ** -skew. Sizes are log-uniform.

    `multicast` is the share of transfers with further targets, and `dependent` of those that await another.
    """
    generator = np.random.default_rng(seed)
    weights = np.arange(1, endpoints + 1) ** -float(skew)
    chances = np.outer(generator.permutation(weights), generator.permutation(weights))  # [source, target]
    np.fill_diagonal(chances, 0)
    pairs = generator.choice(endpoints**2, count, p=chances.ravel() / chances.sum())
    bits = np.uint64(1) << np.arange(endpoints, dtype=np.uint64)

    transfers = np.zeros(count, TRANSFER)
    transfers["source"], transfers["targets"] = pairs // endpoints, bits[pairs % endpoints]
    wide = np.flatnonzero(generator.random(count) < multicast)
    for _ in range(_MOST_EXTRA_TARGETS):
        transfers["targets"][wide] |= generator.choice(bits, len(wide))
    transfers["targets"] &= ~bits[transfers["source"]]
    transfers["bytes"] = 2 ** generator.uniform(np.log2(_SMALLEST), np.log2(_LARGEST), count) // 256 * 256
    transfers["address"] = generator.permutation(count) * _LARGEST

    after = 1 + np.flatnonzero(generator.random(count - 1) < dependent)
    return Phase(transfers, np.stack([generator.integers(after), after], axis=1).astype(np.int32))
