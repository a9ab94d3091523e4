"""Chooses the weights that a kernel asks for in L2, so that memory stays busy between the large kernels.

The trunk's weights lie in the order of their ops, so a matrix comes with the gains and biases before it.
"""

from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

from strata.kernels.abi import GateArgs, MatmulArgs
from strata.kernels.quant.formats import FORMATS_BY_ID

if TYPE_CHECKING:
    from strata.kernels.cuda.launcher import Launcher

NOTHING = (c_void_p(), 0)
_L2_SHARE = 3  # a third of L2: on some cards each half of it keeps a copy of its own
_MOST_GAP = 16 << 20  # of other weights before the next matrix


class WeightPrefetch:
    def __init__(self, cuda: "Launcher") -> None:
        self._cuda = cuda
        self._asked = range(0)  # the addresses of the last request
        self._read_end = 0  # of the last matrix that was launched

    def note(self, launched: MatmulArgs) -> None:
        self._read_end = _weights(launched).stop

    def next_matrix(self) -> tuple[c_void_p, int]:
        """A kernel's arguments `next_weights` and `next_bytes`."""
        return self._ask(self._upcoming()[:1])

    def next_layer(self) -> tuple[c_void_p, int]:
        """Likewise, for all that comes before the next router."""
        return self._ask(self._upcoming())

    def _upcoming(self) -> list[range]:
        found = []
        for _, args in self._cuda.waiting:
            if weights := _weights(args):
                found.append(weights)
            if isinstance(args, GateArgs):
                break
        return found

    def _ask(self, matrices: list[range]) -> tuple[c_void_p, int]:
        if not matrices or not self._cuda.small:
            return NOTHING
        start, end = matrices[0].start, matrices[0].stop
        for weights in matrices[1:]:
            if 0 <= weights.start - end <= _MOST_GAP:
                end = weights.stop
        room = self._cuda.target.l2_bytes // _L2_SHARE
        if start in self._asked:
            room, start = room - (self._asked.stop - start), self._asked.stop
        elif 0 <= start - self._read_end <= _MOST_GAP:
            start = self._read_end
        end = min(end, start + room)
        if end <= start:
            return NOTHING
        self._asked = range(self._asked.start if start == self._asked.stop else start, end)
        return c_void_p(start), end - start


def _weights(args: Any) -> range:
    """The addresses of an op's matrices, as far as they are adjacent."""
    if isinstance(args, GateArgs) and (start := args.router[0].matrix):
        return range(start, start + 4 * args.experts * args.width)
    if not isinstance(args, MatmulArgs):
        return range(0)
    start = end = args.matrix[0].tiles
    for matrix in args.matrix[: args.matrices]:
        if 0 <= matrix.tiles - end <= _MOST_GAP:
            end = matrix.tiles + FORMATS_BY_ID[matrix.type].tiled_bytes(matrix.rows, args.columns)
    return range(start, end)
