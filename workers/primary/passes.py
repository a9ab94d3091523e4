"""Fills the device's window and runs it. Nothing else in the primary launches work or waits for it."""

from strata.kernels.exchange import FETCH_BYTES, FETCH_NS
from strata.kernels.workspace import Workspace
from strata.workers.primary.device import Device
from strata.workers.primary.sequence import Generation, Part


class Passes:
    def __init__(self, device: Device) -> None:
        self._backend, self._exchange, self._window = device.backend, device.exchange, device.backend.window
        self._workspace = Workspace(device.backend.program, device.cache_bytes)
        self._step = 0

    def refill_seconds(self, rows: int) -> float:
        """What the link needs to bring back the experts that a window of this size would push out."""
        lent = min(self._workspace.loan_bytes(rows), self._workspace.cache_bytes) - self._backend.loan_bytes
        nanoseconds, fetched = self._exchange.counters[[FETCH_NS, FETCH_BYTES]].tolist()
        return max(lent, 0) * nanoseconds / fetched / 1e9 if fetched else 0.0

    def launch_step(self, parts: list[Part]) -> tuple[int, int]:
        """Returns the window's rows, and the positions by which it moves its longest sequence."""
        window, row, output, advance = self._window, 0, 0, 0
        for part in parts:
            sequence, start = part.sequence, part.sequence.computed
            end = row + part.rows + len(part.drafts)
            assert sequence.slot is not None
            if end == row + 1:  # a tenth of the time of slices
                window.tokens[row], window.positions[row] = sequence.tokens[start], start
                window.slots[row] = sequence.slot
            else:
                window.tokens[row:end] = sequence.tokens[start : start + part.rows] + part.drafts
                window.positions[row:end] = range(start, start + end - row)
                window.slots[row:end] = sequence.slot
            for index in range(part.outputs):
                if isinstance(sequence, Generation):
                    sequence.sampler.describe(
                        window, output + index, end - part.outputs + index, part.drafts[:index]
                    )
                else:
                    target = sequence.tokens[min(start + index + 1, len(sequence.tokens) - 1)]
                    window.outputs[output + index] = (0, row + index, target, 0, 0, 1, 0, 1, False, 0, 0)
            row, output, advance = end, output + part.outputs, max(advance, part.rows)
        self._step = self._step % 0xFFFFFFFF + 1  # never 0, which a fresh doorbell shows
        window.seal(row, output, self._step)
        self._backend.prepare(row)
        self._exchange.start_step(self._step, advance, self._backend.loan_bytes)
        return row, advance

    def wait(self) -> None:
        self._backend.run()
        self._exchange.finish_step(self._step)
