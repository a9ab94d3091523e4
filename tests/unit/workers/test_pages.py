"""The page store under random use, on a device whose state is easy to check."""

import random

import pytest
from fake_storage import PAGE_BYTES, FakeStorage, states

from strata.kernels.abi import PAGE
from strata.workers.primary.cache import page_tree
from strata.workers.primary.cache.page_tree import _shared_length as shared_length
from strata.workers.primary.cache.pages import PageStore

PAGES = 9


@pytest.mark.parametrize("offloaded", [0, 1, 5, 40])
def test_requests_always_find_their_own_state(offloaded):
    chance, device = random.Random(offloaded), FakeStorage(PAGES)
    store = PageStore(device, offloaded * PAGE_BYTES)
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
                device.kv[pages[position // PAGE].physical, position % PAGE] = state
            if end > start:
                store.publish(pages, tokens, start, end)
        elif running:
            store.close(running.pop(chance.randrange(len(running)))[1])
        elif store.can_offload_ahead:
            store.offload_ahead()

        for tokens, pages, held in running:
            cells = device.kv[[page.physical for page in pages]].ravel()
            assert cells[:held].tolist() == states(tokens[:held])
        assert store.available == PAGES - len({page.physical for _, pages, _ in running for page in pages})
    assert reused > 5000
    assert len(device.buffers) <= offloaded


def test_a_lookup_compares_few_pages_however_many_prompts_are_cached(monkeypatch):
    store, compared = PageStore(FakeStorage(3000), 0), []
    monkeypatch.setattr(
        page_tree, "_shared_length", lambda *pair: compared.append(pair) or shared_length(*pair)
    )
    for number in range(3000):
        compared.clear()
        tokens = [1, 2, 3, number * 7 % 3001, 4]
        pages, held = store.open(tokens, 4)
        store.publish(pages, tokens, held, 5)
        store.close(pages)
        assert held == (3 if number else 0)
        assert len(compared) <= 8
