"""Continuous batching on llama.cpp, as its server does it. It runs in the process of peer_process.py."""

import collections
import itertools
import sys
import time
from dataclasses import dataclass
from typing import Any

import llama_cpp

from strata.tools.bench.peer_messages import TimeBatch, TimeTogether


@dataclass
class _Slot:
    tokens: list[int]  # the prompt, and all of the completion that is read back
    prompt: int
    position: int


def time_batch(context: Any, request: TimeBatch) -> float:
    """Reads the prompts' common prefix once. It is spared the sampling, as the completions are given."""
    memory, capacity = llama_cpp.llama_get_memory(context), llama_cpp.llama_n_batch(context)
    sequences = min(llama_cpp.llama_n_seq_max(context), len(request.prompts))
    columns = zip(*(prompt[:-1] for prompt in request.prompts), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    waiting = collections.deque(
        _Slot(prompt + completion[:-1], len(prompt), shared)
        for prompt, completion in zip(request.prompts, request.completions, strict=True)
    )
    batch, slots = llama_cpp.llama_batch_init(capacity, 0, 1), dict[int, _Slot]()
    llama_cpp.llama_memory_clear(memory, False)

    start = time.perf_counter()
    if shared:
        _add(batch, 0, _Slot(request.prompts[0], len(request.prompts[0]), 0), shared)
        _decode(context, batch)
        for sequence in range(1, sequences):
            llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    while waiting or slots:
        for sequence in range(sequences):
            if waiting and sequence not in slots:
                slots[sequence] = waiting.popleft()
        # Every completion gets its next token, and prompts take the rest of the batch.
        room = capacity - sum(slot.position >= slot.prompt for slot in slots.values())
        for sequence, slot in sorted(slots.items()):
            rows = min(slot.prompt - slot.position, room) if slot.position < slot.prompt else 1
            room -= rows if slot.position < slot.prompt else 0
            _add(batch, sequence, slot, rows)
        _decode(context, batch)
        for sequence in [sequence for sequence, slot in slots.items() if slot.position == len(slot.tokens)]:
            llama_cpp.llama_memory_seq_rm(memory, sequence, shared, -1)
            del slots[sequence]
    seconds = time.perf_counter() - start
    llama_cpp.llama_batch_free(batch)
    return seconds


def time_together(context: Any, request: TimeTogether) -> float:
    batch = llama_cpp.llama_batch_init(llama_cpp.llama_n_batch(context), 0, 1)
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    pairs = zip(request.prompts, request.continuations, strict=True)
    slots = [_Slot(prompt + continuation, len(prompt), 0) for prompt, continuation in pairs]
    for sequence, slot in enumerate(slots):
        _add(batch, sequence, slot, slot.prompt)
        _decode(context, batch)
    start = time.perf_counter()
    for _ in request.continuations[0]:
        for sequence, slot in enumerate(slots):
            _add(batch, sequence, slot, 1)
        _decode(context, batch)
    seconds = time.perf_counter() - start
    llama_cpp.llama_batch_free(batch)
    return seconds


def _add(batch: Any, sequence: int, slot: _Slot, rows: int) -> None:
    for position in range(slot.position, slot.position + rows):
        row = batch.n_tokens
        batch.token[row], batch.pos[row] = slot.tokens[position], position
        batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        batch.logits[row] = position >= slot.prompt - 1
        batch.n_tokens += 1
    slot.position += rows


def _decode(context: Any, batch: Any) -> None:
    if status := llama_cpp.llama_decode(context, batch):
        sys.exit(f"llama_decode failed with status {status}")
    llama_cpp.llama_synchronize(context)
    batch.n_tokens = 0
