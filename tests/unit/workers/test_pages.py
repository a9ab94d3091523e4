"""The page store under random use, on a device whose state is easy to check."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from strata.kernels.abi import PAGE
from strata.workers.primary.cache.pages import PageStore

PAGES, PAGE_BYTES = 9, 8 * PAGE


class Device:
    """A cell holds a hash of the tokens up to it."""

    def __init__(self):
        self.program = SimpleNamespace(page_bytes=PAGE_BYTES, limits=SimpleNamespace(pages=PAGES))
        self.cells = np.zeros((PAGES, PAGE), np.int64)
        self.buffers = set()

    def write_page(self, place, data):
        self.cells[place] = data.view(np.int64)

    def read_page(self, place, data):
        self.buffers.add(id(data))
        data.view(np.int64)[:] = self.cells[place]

    def copy_page(self, target, source):
        self.cells[target] = self.cells[source]


def states(tokens):
    state = 0
    return [state := hash((state, token)) for token in tokens]


@pytest.mark.parametrize("parked", [0, 1, 5, 40])
def test_requests_always_find_their_own_state(parked):
    chance, device = random.Random(parked), Device()
    store = PageStore(device, parked * PAGE_BYTES)
    texts, running, reused = [[]], [], 0
    for _ in range(1500):
        if chance.random() < 0.4:
            tokens = chance.choice(texts[-6:])[: chance.choice([0, 64, 128, 300, chance.randrange(300)])]
            tokens = tokens + [chance.randrange(2) for _ in range(chance.choice([not tokens, 1, 70]))]
            if opened := store.open(tokens, len(tokens) - 1):
                running.append([tokens, *opened])
                texts.append(tokens)
                reused += opened[1]
        elif running and chance.random() < 0.6:
            request = chance.choice(running)
            tokens, pages, start = request
            request[2] = end = chance.choice([len(tokens), chance.randint(start, len(tokens))])
            for position, state in list(enumerate(states(tokens)))[start:end]:
                device.cells[pages[position // PAGE].place, position % PAGE] = state
            if end > start:
                store.commit(pages, tokens, start, end)
        elif running:
            store.close(running.pop(chance.randrange(len(running)))[1])
        elif store.can_offload_ahead:
            store.offload_ahead()

        for tokens, pages, held in running:
            cells = device.cells[[page.place for page in pages]].ravel()
            assert cells[:held].tolist() == states(tokens[:held])
        assert store.available == PAGES - len({page.place for _, pages, _ in running for page in pages})
    assert reused > 5000
    assert len(device.buffers) <= parked
