"""Runs one op on a back end, with inputs that the test supplies for each batch."""

import gguf
import numpy as np
from backends import constant, started

from strata.kernels import native
from strata.kernels.graph.expert_layout import ExpertShape
from strata.kernels.graph.program import Limits, Pass
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import experts, sampling
from strata.kernels.quant.formats import F32, FORMATS
from strata.shm import segment
from strata.tools.bench.random_weights import random_weights

EPSILON = 1e-5
ROWS = 40
BATCHES = [(0, 1), (1, 6), (6, ROWS)]  # on a GPU, small and large batches take different kernels


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def outputs(op, dtype=np.float32):
    return list(map(np.concatenate, zip(*(op.run((0, *rows), dtype=dtype) for rows in BATCHES), strict=True)))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=2e-4, atol=2e-5)


def floats(array):
    return constant(np.asarray(array, np.float32))


class SingleOp:
    """Trace the op on `ops`, with rows from `input`. Then `start`, and `run` each batch."""

    def __init__(self, rows=64, context=64, slots=1, expert_count=1, top_k=1, **limits):
        self._slot_pages = -(-context // 64)
        self.limits = Limits(rows, context, slots, slots * self._slot_pages, **limits)
        self.ops = Trace(self.limits, expert_count, top_k, EPSILON)
        self._inputs = {}
        self._zeros = self.input(np.zeros((slots, context, 32)))

    def input(self, by_position):
        """by_position: [slots][positions][...]"""
        data = np.asarray(by_position, np.float32)
        data = data.reshape(*data.shape[:2], -1)
        rows = Operand(floats(np.zeros((self.limits.rows, data.shape[2]))), data.shape[2], None)
        self._inputs[rows.values] = data
        return rows

    def add_zero_experts(self, routing=None):
        """Every program needs a layer of experts. These add nothing."""
        ops, zeros = self.ops, self._zeros
        routing = routing or experts.gate(ops, zeros, floats(np.zeros((ops.experts.experts, 32))))
        experts.add_experts(ops, zeros, zeros, routing, ExpertShape(F32, F32, 32, 32))

    def finish(self):
        if not self.ops.experts.layers:
            self.add_zero_experts()
        sampling.sample(self.ops, Rows(self._zeros.values, 32))
        self.program = self.ops.finish()
        return self.program

    def start(self, name, *outputs):
        self.finish()
        return self.load(name, *outputs)

    def load(self, name, *outputs):
        """The outputs are buffers, and stay readable after a batch."""
        program, self._outputs = self.program, outputs
        program.sent += outputs
        self.backend = started(name, program, segment.private(program.experts.total_bytes))
        for slot in range(self.limits.slots):
            self.backend.write_page_table(slot, self.pages(slot))
        return self

    def pages(self, slot):
        """Interleaved with the other slots', and in descending order."""
        return list(range(self.limits.pages - 1 - slot, -1, -self.limits.slots))

    def run(self, *segments, dtype=np.float32, drafts=0, kind=Pass.STEP):
        """A segment is (slot, start, end), and its last rows are `drafts`. Returns each output's rows."""
        backend, batch = self.backend, self.backend.batch
        slots = np.concatenate([np.full(end - start, slot) for slot, start, end in segments])
        positions = np.concatenate([np.arange(start, end) for _, start, end in segments])
        rows, first = len(slots), 0
        batch.slots[:rows], batch.positions[:rows] = slots, positions
        for index, (_, start, end) in enumerate(segments):
            batch.set_segment(index, first, end - start, end - start - drafts, index * drafts)
            first += end - start
        batch.seal(rows, 0, 1, len(segments))
        backend.prepare(rows, kind)
        for buffer, data in self._inputs.items():
            if buffer in self.program.buffers:
                backend.write(backend.address_of(buffer), np.ascontiguousarray(data[slots, positions]))
        backend.run()
        found = (backend.read(backend.address_of(each), rows * each.size) for each in self._outputs)
        return [each.view(dtype).reshape(rows, -1) for each in found]


def random_matrix(type_name, rows, columns, spread, seed=0, bias=None):
    """A Matrix, and its weights as floats."""
    kind = FORMATS[type_name]
    data = random_weights(type_name, (rows, columns), spread, np.random.default_rng([seed, rows, columns]))
    tiles = np.empty(kind.tiled_bytes(rows, columns), np.uint8)
    native.host().tile_matrix(kind.id, native.address(data), rows, columns, native.address(tiles))
    matrix = Matrix(constant(tiles), kind, rows, columns, bias=None if bias is None else floats(bias))
    return matrix, gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]).reshape(rows, columns)
