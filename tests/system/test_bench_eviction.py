"""The replay of eviction rules."""

import functools
import itertools
import re

import numpy as np
import pytest
from running import strata

from strata.tools.bench.eviction import RULES, hit_rate


@pytest.mark.parametrize("seed", range(5))
def test_the_optimal_rule_equals_a_search_of_all_choices(seed):
    uses = np.random.default_rng(seed).integers(0, 5, 14)

    @functools.cache
    def most_hits(index, held):
        if index == len(uses):
            return 0
        choices = itertools.combinations(sorted({*held, uses[index]}), min(2, len({*held, uses[index]})))
        return (uses[index] in held) + max(most_hits(index + 1, choice) for choice in choices)

    assert hit_rate(uses.reshape(-1, 1, 1), 5, 2, RULES["optimal"]) == most_hits(0, ()) / len(uses)


def test_no_rule_beats_the_optimal_one(tiny_gguf, tmp_path):
    output = strata("bench", "eviction", tiny_gguf("qwen4exp"), "--tokens", 100, cwd=tmp_path).stdout
    rates = np.array(re.findall(r"([\d.]+)% +([\d.]+)% +([\d.]+)%", output)[1:], float)
    assert len(rates) == len(RULES)
    assert (rates[-1] > rates[:-1].max(axis=0)).all()
