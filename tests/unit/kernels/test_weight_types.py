"""Every type dequantizes exactly as an outside oracle does, in the reference and as an embedding table."""

import numpy as np
import pytest
from backends import BACKENDS, constant, run, started
from oracle import dequantize
from tiny_models import random_weights

from strata.kernels import native
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.program import Limits
from strata.kernels.graph.trace import Matrix, Trace
from strata.kernels.ops.dense import embed, norm
from strata.kernels.ops.experts import add_experts, gate
from strata.kernels.ops.sampling import sample
from strata.kernels.quant import reference_formats
from strata.kernels.quant.formats import F32, FORMATS
from strata.shm import segment

TOKENS, WIDTH = 41, 512  # the last tile is partial


def table(type_name, rows):
    data = random_weights(type_name, (rows, WIDTH), 0.08, np.random.default_rng(2))
    if type_name == "MXFP4":
        data[:5, 0] = [0, 1, 2, 3, 251]  # subnormal scales, and a huge one
    if type_name == "NVFP4":
        data[:5, 0] = [0, 1, 7, 126, 127]  # likewise, and NaN, which counts as 0
    return data


@pytest.mark.parametrize("type_name", [name for name, kind in FORMATS.items() if kind.quantized])
def test_the_reference_unpacks_as_the_oracle_does(type_name):
    data = table(type_name, 500)
    unpacked = reference_formats.unpack(FORMATS[type_name], data)
    values = unpacked.scales[..., None] * unpacked.codes.astype(np.float32)
    if unpacked.minimums is not None:
        values -= unpacked.minimums[..., None]
    expected = dequantize(data, type_name)
    np.testing.assert_array_equal(values.reshape(expected.shape), expected)
    assert expected[5:].std() == pytest.approx(0.08, rel=0.2)


@pytest.mark.parametrize("type_name", FORMATS)
@pytest.mark.parametrize("name", BACKENDS)
def test_embeddings_are_the_oracles(name, type_name):
    kind, data = FORMATS[type_name], table(type_name, TOKENS)
    expected = dequantize(data, type_name)
    shape = (TOKENS * WIDTH // kind.table_columns, kind.table_columns)
    tiles = np.empty(kind.tiled_bytes(*shape), np.uint8)
    native.host().tile_matrix(kind.id, native.address(data), *shape, native.address(tiles))

    trace = Trace(Limits(TOKENS, 64, 1, 1), 1, top_k=1, epsilon=1)
    embedded = embed(trace, Matrix(constant(tiles), kind, *shape), WIDTH)
    # A program needs a layer of experts. These are zeros, and add nothing.
    zeros = constant(np.zeros(WIDTH, np.float32))
    operand = norm(trace, embedded, zeros)
    add_experts(trace, embedded, operand, gate(trace, operand, zeros), ExpertShape(F32, F32, WIDTH, 32))
    sample(trace, embedded)
    program = trace.finish()
    backend = started(name, program, segment.private(program.experts.total_bytes))
    backend.batch.tokens[:TOKENS] = np.arange(TOKENS)
    run(backend, TOKENS)
    found = backend.read(backend.address_of(embedded.values), expected.nbytes).view(np.float32)
    np.testing.assert_array_equal(found, expected.ravel())
