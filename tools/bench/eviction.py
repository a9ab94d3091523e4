"""Replays a model's routing on real text under several eviction rules, beside the optimal one."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import PAGE, TIERS
from strata.kernels.cpu.backend import CpuBackend
from strata.kernels.graph.program import Limits
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import Exchange, ExchangeLayout, LookupCounts
from strata.model.architectures import trace_model
from strata.model.expert_loader import open_expert_files
from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.shm import segment
from strata.shm.errors import InputError
from strata.tools.bench.workload import source_ids
from strata.tools.tables import percent, print_table
from strata.workers.planner.placement import HALF_LIFE, simulated_planner

Routing = NDArray[np.int64]  # [tokens][layers][top_k] of keys: layer * experts + expert
# Scores the experts that were just used, from their old scores, the time now and the times of their next
# use, both in tokens. The lowest score is evicted first.
Rule = Callable[[NDArray[np.float64], float, NDArray[np.float64]], NDArray[np.float64] | float]

_SHARES = (0.125, 0.25, 0.5)


def _decayed_frequency(half_life: float) -> Rule:
    return lambda before, now, _: np.logaddexp2(before, now / half_life)


RULES: dict[str, Rule] = {
    "least recently used": lambda before, now, next_use: now,
    **{
        f"decayed frequency, half-life {life:g}": _decayed_frequency(life)
        for life in (HALF_LIFE / 4, HALF_LIFE, 4 * HALF_LIFE)
    },
    "least often used": _decayed_frequency(np.inf),
    "optimal": lambda before, now, next_use: -next_use,
}


def run(model: str, text: Path | None, tokens: int) -> None:
    file = GgufFile(source.resolve(model))
    if not (ids := list(source_ids(file, text)[:tokens])):
        raise InputError(f"{text} has no text")
    routing, keys = route(file, ids)
    rows = [
        (name, *(percent(hit_rate(routing, keys, int(share * keys), rule), 1) for share in _SHARES))
        for name, rule in RULES.items()
    ]
    title = f"Hit rates on {len(routing):,} tokens, by the share of experts cached"
    print_table(("rule", *(f"{share:.1%}" for share in _SHARES)), rows, title)


def route(file: GgufFile, ids: list[int]) -> tuple[Routing, int]:
    """Reads the text on the CPU. Returns its routing, and the number of keys."""
    pages, threads = -(-len(ids) // PAGE), len(os.sched_getaffinity(0))
    program, weights = trace_model(file, Limits(rows=len(ids), context=len(ids), slots=1, pages=pages))
    experts, backend = program.experts, CpuBackend(program, "auto", threads, spin=False)
    layout = ExchangeLayout(experts, len(ids), alone=True)
    exchange = Exchange(layout, segment.private(layout.total_bytes), spin=False, patience_s=1)
    backend.load()
    offsets = simulated_planner(experts, experts.total_bytes, None).offsets  # the cache holds every expert
    backend.start(exchange, segment.private(0), Workspace(program, experts.total_bytes), offsets)
    files = open_expert_files(weights, experts)
    files.read_all(offsets, lambda offset, blob: backend.write(backend.cache_address + offset, blob))
    backend.write_page_table(0, list(range(pages)))

    batch = backend.batch
    batch.tokens[:], batch.positions[:], batch.segments[0] = ids, range(len(ids)), (0, len(ids), len(ids), 0)
    batch.earlier[1:, 0], batch.earlier[2:, 1] = ids[:-1], ids[:-2]
    batch.seal(len(ids), outputs=0, step=1, segments=1)
    backend.prepare(len(ids))
    exchange.start_step(1, len(ids), cache_begin=0)
    backend.run()
    tally = LookupCounts.empty(len(ids), experts.layers * experts.top_k)
    by_expert = np.zeros((experts.layers, experts.experts, TIERS), np.int64)
    exchange.prepare_tally(tally.by_row, by_expert, tally.ids)()
    by_token = tally.ids.reshape(experts.layers, len(ids), experts.top_k).swapaxes(0, 1).astype(np.int64)
    return by_token + experts.experts * np.arange(experts.layers)[:, None], experts.layers * experts.experts


def hit_rate(routing: Routing, keys: int, slots: int, rule: Rule) -> float:
    """After each layer the cache keeps the highest scores among what it held and what was just used."""
    uses = routing.reshape(-1, routing.shape[2])
    times, upcoming, next_uses = (
        np.arange(len(uses)) / routing.shape[1],
        np.full(keys, np.inf),
        np.empty(uses.shape),
    )
    for index in reversed(range(len(uses))):
        next_uses[index], upcoming[uses[index]] = upcoming[uses[index]], times[index]

    worth, held, hits = np.full(keys, -np.inf), np.zeros(keys, bool), 0
    for used, now, next_use in zip(uses, times, next_uses, strict=True):
        hits += int(held[used].sum())
        worth[used], held[used] = rule(worth[used], now, next_use), True
        candidates = np.flatnonzero(held)
        if (excess := len(candidates) - slots) > 0:
            held[candidates[np.argpartition(worth[candidates], excess - 1)[:excess]]] = False
    return hits / uses.size
