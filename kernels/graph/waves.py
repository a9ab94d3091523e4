"""The waves in which a large batch takes a layer's experts through little VRAM; see Waves in exchange.h."""

from dataclasses import dataclass

from strata.kernels import abi
from strata.kernels.graph.expert_layout import ExpertLayout

# More waves take a smaller ring, which evicts fewer experts. But they leave a GPU less work in each.
_COUNTS = (4, 8, 16)
_LEAST_BUFFERS, _SMOOTH_BUFFERS = 2, 5  # with so many, a smaller wave would save little of the ring


@dataclass(frozen=True)
class Waves:
    count: int
    buffers: int

    @classmethod
    def least(cls, layout: ExpertLayout) -> "Waves":
        return cls(min(_COUNTS[-1], layout.experts), _LEAST_BUFFERS)

    @classmethod
    def within(cls, layout: ExpertLayout, room: int, ahead_bytes: int) -> "Waves":
        """Waves whose ring fits in `room`, and takes what the link copies while the trunk runs."""
        for count in (min(each, layout.experts) for each in _COUNTS):
            wave_bytes = cls(count, 1).ring_bytes(layout)
            wanted, fitting = _LEAST_BUFFERS + -(-ahead_bytes // wave_bytes), room // wave_bytes
            if wanted >= _SMOOTH_BUFFERS and min(wanted, count + 1) <= fitting:
                break
        assert fitting >= _LEAST_BUFFERS, "the workspace always has room for the least waves"
        return cls(count, min(wanted, fitting, count + 1))

    def ring_bytes(self, layout: ExpertLayout) -> int:
        return self.buffers * -(-layout.experts // self.count) * layout.largest_blob

    def native(self) -> abi.Waves:
        return abi.Waves(self.count, self.buffers)


NO_WAVES = Waves(1, 0)
