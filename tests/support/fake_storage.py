"""Device memory for tests of the scheduler and the prefix cache. It holds hashes in place of KV and state."""

from types import SimpleNamespace

import numpy as np

from strata.kernels.abi import PAGE
from strata.kernels.graph.program import Limits

PAGE_BYTES, STATE_BYTES = 8 * PAGE, 8


def states(tokens):
    """What each position must hold: a hash of the tokens up to it."""
    state = 0
    return [state := hash((state, token)) for token in tokens]


class FakeStorage:
    def __init__(self, pages, rows=64, slots=1, recurrent=False, reserved=None):
        limits = Limits(rows, pages * PAGE, slots, pages, reserved_pages=reserved)
        self.program = SimpleNamespace(
            page_bytes=PAGE_BYTES, state_bytes=STATE_BYTES * recurrent, limits=limits
        )
        self.kv = np.zeros((pages, PAGE), np.int64)
        self.states = np.zeros(slots, np.int64)
        self.page_tables = {}
        self.open_pages = reserved or pages
        self.buffers = set()

    def resize_kv(self, pages):
        self.open_pages = pages
        self.kv[: len(self.kv) - pages] = -1  # experts move in

    def write_page_table(self, slot, pages):
        assert min(pages, default=len(self.kv)) >= len(self.kv) - self.open_pages
        self.page_tables[slot] = list(pages)

    def write_page(self, page, data):
        self.kv[page] = data.view(np.int64)

    def read_page(self, page, into):
        self.buffers.add(id(into))
        into.view(np.int64)[:] = self.kv[page]

    def copy_page(self, target, source):
        self.kv[target] = self.kv[source]

    def write_state(self, slot, data):
        self.states[slot] = data.view(np.int64)[0]

    def read_state(self, slot, into):
        into.view(np.int64)[0] = self.states[slot]

    def host_memory(self, size):
        return np.zeros(size, np.uint8)
