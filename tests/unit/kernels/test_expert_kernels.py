"""Every back end gives an expert's rows the reference's bits."""

from fractions import Fraction

import numpy as np
import pytest
from backends import BACKENDS, run
from expert_cases import CASES, EXPERTS, MOST_ROWS, case, expert_backend
from oracle import dequantize

from strata.kernels.quant import reference
from strata.kernels.quant.formats import FORMATS


@pytest.mark.parametrize("case_name", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_expert_rows_have_the_bits_of_the_reference(name, case_name):
    shape, weights, rows, expected = case(case_name)
    # The batch opens with expert 39's rows, so its first n rows are n rows of one expert.
    # The whole batch gives expert e its e + 1 rows.
    sizes = range(1, MOST_ROWS + 1)
    routes = np.concatenate([np.full(size, size - 1) for size in reversed(sizes)])
    sources = np.arange(len(routes)) % MOST_ROWS
    backend, x = expert_backend(name, shape, weights, rows[sources], routes)
    expected = expected + np.float32(0)  # each row is added to a residual of zeros
    for count in [*sizes, len(routes)]:
        backend.prepare(count)
        backend.write(backend.address_of(x), np.zeros((count, shape.hidden), np.float32))
        run(backend, count)
        found = backend.read(backend.address_of(x), 4 * count * shape.hidden).view(np.uint32)
        np.testing.assert_array_equal(
            found, expected[sources[:count]].view(np.uint32).ravel(), f"{count} rows"
        )


@pytest.mark.gpu
@pytest.mark.parametrize("case_name", ["Q4_K", "Q8_0", "clamped, with biases", "gate and up of two types"])
def test_experts_with_many_rows_have_those_bits_too(case_name):
    """So many that a GPU takes its tallest blocks."""
    shape, weights, rows, expected = case(case_name)
    routes = np.repeat(np.arange(EXPERTS), 4 * np.arange(EXPERTS) + 1)
    sources = np.arange(len(routes)) % MOST_ROWS
    backend, x = expert_backend("cuda", shape, weights, rows[sources], routes)
    run(backend, len(routes))
    found = backend.read(backend.address_of(x), 4 * len(routes) * shape.hidden)
    assert found.tobytes() == (expected[sources] + np.float32(0)).tobytes()


@pytest.mark.parametrize("type_name", FORMATS)
def test_the_reference_is_close_to_plain_arithmetic(type_name):
    _, weights, rows, expected = case(type_name)
    gate, up, down = (dequantize(part.data, type_name) for part in weights)
    x = rows[8:].astype(np.float64)
    plain = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    error = np.linalg.norm(expected[8:] - plain) / np.linalg.norm(plain)
    assert error < (0.02 if FORMATS[type_name].quantized else 1e-5)


def test_fma_rounds_once():
    # The exact result lies just above a float32 tie, on which float64 arithmetic would land.
    a, c = np.float32(1 + 2**-12), np.float32(2**-60)
    assert Fraction(float(a)) ** 2 == 1 + Fraction(1, 2**11) + Fraction(1, 2**24)
    assert reference.fma(a, a, c) == np.float32(1 + 2**-11 + 2**-23)
    assert np.float32(float(a) * float(a) + float(c)) == np.float32(1 + 2**-11)
