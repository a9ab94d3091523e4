"""The residual of models with manifold-constrained hyper-connections (mHC): four streams that blocks mix."""

from collections.abc import Callable

from strata.kernels.abi import MIXED_STREAMS, STREAM_COEFFICIENTS
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.trace import Operand, Rows
from strata.kernels.ops import activations
from strata.kernels.ops.mixed_streams import StreamWeights, mix_streams, read_streams
from strata.kernels.ops.streams import Streams
from strata.model.architectures import layers

_MOST_ITERATIONS = 1000


class MixedResidual:
    def __init__(self, model: layers.Model, start: Rows) -> None:
        """`start` is the streams, or one row that each of them copies."""
        self._model, weights = model, model.weights
        self._iterations = weights.count("hyper_connection.sinkhorn_iterations")
        self._epsilon = weights.number("hyper_connection.epsilon")
        if (count := weights.count("hyper_connection.count")) != MIXED_STREAMS:
            raise weights.refusal(f"it has {count} residual streams, not {MIXED_STREAMS}")
        if self._iterations > _MOST_ITERATIONS:
            raise weights.refusal(
                f"it has {self._iterations} Sinkhorn iterations; the limit is {_MOST_ITERATIONS}"
            )
        copies = Streams(model.ops, MIXED_STREAMS, model.hidden)
        copies.add(start)
        self._streams = copies.rows

    @property
    def streams(self) -> Rows:
        return self._streams

    def apply(self, block: str, part: str, sublayer: Callable[[Operand], Rows]) -> None:
        """Runs a sublayer on the normed mix of the streams, and writes its result back."""
        x, coefficients = self._read(f"{block}.hc_{part}", writes=True)
        assert coefficients
        result = sublayer(layers.norm(self._model, x, f"{block}.{part}_norm"))
        mix_streams(self._model.ops, self._streams, result, coefficients)

    def mean(self) -> Rows:
        return activations.stream_mean(self._model.ops, self._streams, MIXED_STREAMS)

    def weighted_sum(self, name: str) -> Rows:
        """Reads the streams as a sublayer does, for a head with weights of its own."""
        return self._read(name, writes=False)[0]

    def _read(self, name: str, writes: bool) -> tuple[Rows, Buffer | None]:
        floats, count = self._model.weights.floats, STREAM_COEFFICIENTS if writes else MIXED_STREAMS
        weights = StreamWeights(
            matrix=floats(f"{name}_fn", count, self._streams.width),
            scales=floats(f"{name}_scale", 3 if writes else 1),
            biases=floats(f"{name}_base", count),
            writes=writes,
        )
        return read_streams(self._model.ops, self._streams, weights, self._iterations, self._epsilon)
