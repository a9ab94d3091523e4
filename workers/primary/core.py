"""Takes one step at a time: fills a batch, runs it, and commits what it sampled."""

import time

from strata.kernels.graph.program import Pass
from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.chunk_sizer import ChunkSizer
from strata.workers.primary.outputs import OutputProcessor
from strata.workers.primary.pending_outputs import PendingOutputs
from strata.workers.primary.pipeline_runner import Runner
from strata.workers.primary.runner import ModelRunner
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, ScheduledSequence, Scoring
from strata.workers.primary.speculation import suffix as drafters
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.primary.speculation.policy import Speculation
from strata.workers.primary.state_hash import hash_state
from strata.workers.primary.stats import Stats
from strata.workers.specs import ROUTER, SUPERVISOR, RunSpec


class EngineCore:
    def __init__(self, device: Runner, prefixes: PrefixCache, run: RunSpec, channel: Channel) -> None:
        self._backend = backend = device.backend
        self._recurrent = prefixes.recurrent
        self._device = device
        self._run = run
        self._channel = channel
        self._runner = ModelRunner(device)
        self._outputs = OutputProcessor(backend)
        chunk_sizer = ChunkSizer(run.chunk, device.refill_seconds) if run.adaptive_chunk else None
        self._scheduler = Scheduler(backend, prefixes, chunk_sizer)
        self._mtp = None
        if Pass.FOLLOW in backend.program.passes:
            self._mtp = MtpDrafter(
                self._runner, backend.batch, lambda text: channel.send(SUPERVISOR, messages.Notice(text))
            )
        self._speculation = Speculation(run, self._scheduler, self._mtp) if run.speculation_rows > 1 else None
        self._stats = Stats(device, run.pcie_share)
        self._pending = PendingOutputs(self._stats, channel)
        self._generations: dict[int, Generation] = {}
        self._preparing: list[Generation] = []  # their grammars may still be compiling
        self._to_hash: list[Generation] = []  # ended, but their state is not all there
        self._holds = 0

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing)

    def handle(self, message: messages.Message) -> None:
        self._pending.settle()
        match message:
            case messages.Start():
                self._start(message)
            case messages.Score():
                logits = bytearray() if message.logits else None
                self._scheduler.add(Scoring(message.request, message.tokens, logits=logits))
            case messages.End():
                self._end(message)
            case messages.Hold():
                self._holds += 1 if message.begins else -1
            case messages.AskStatistics():
                self._device.drain()
                self._pending.settle()
                running, waiting, used_pages = self._scheduler.counts
                self._channel.send(
                    SUPERVISOR,
                    self._stats.statistics(message, running, waiting + len(self._preparing), used_pages),
                )
            case _:
                raise TypeError(f"the primary does not take {message!r}")

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        began = time.perf_counter()
        if self._preparing and not self._holds:
            self._add_prepared()
        parts, room = self._scheduler.next_batch()
        hashed = bool(self._to_hash) and self._send_hashes()
        if not parts:
            self._device.drain()
            self._pending.settle()
            return hashed
        if self._speculation:
            self._speculation.add_drafts(parts, room)
        rows, advance = self._runner.launch_step(parts)

        launched, decodes = time.perf_counter(), parts[-1].decodes
        self._pending.settle()
        tally = self._stats.open_round(rows, advance)
        self._runner.wait()

        self._stats.tally()
        if not decodes:
            self._scheduler.measure(parts, rows, time.perf_counter() - launched)
        self._outputs.take(parts)
        self._pending.enter(parts, tally)
        if not decodes:  # a first token waits for no snapshot, and for no admission
            self._pending.settle()
        self._commit(parts, decodes)

        ended = time.perf_counter()
        if decodes and self._speculation:
            self._speculation.measure(len(parts), rows - len(parts), ended - launched)
        self._stats.add_seconds(decodes, ended - began)
        return True

    def _commit(self, parts: list[ScheduledSequence], decodes: bool) -> None:
        """Brings all state to the rows that count."""
        if self._mtp:
            self._mtp.follow(parts, self._pending.settle)
        if self._recurrent:
            if not decodes:
                self._scheduler.save_marked(parts)
            if self._runner.launch_keep(parts):
                self._pending.settle()
                self._runner.wait()
        for part in parts:
            self._scheduler.commit(part.sequence, part.committed)
            if part.final_message:
                self._scheduler.remove(part.sequence)
                self._generations.pop(part.sequence.request, None)

    def _add_prepared(self) -> None:
        for generation in [each for each in self._preparing if each.sampler.ready]:
            self._preparing.remove(generation)
            self._scheduler.add(generation)

    def _start(self, start: messages.Start) -> None:
        try:
            sampler = Sampler(start, self._backend.program.vocabulary, self._run.model_path)
        except InputError as error:
            self._channel.send(
                ROUTER, messages.Refused(start.request, error.code, str(error), bad_input=True)
            )
            return
        drafter = (
            drafters.SuffixDrafter(start.tokens) if self._speculation and self._run.drafter != "mtp" else None
        )
        generation = Generation(
            start.request, list(start.tokens), start=start, sampler=sampler, drafter=drafter
        )
        self._generations[start.request] = generation
        self._preparing.append(generation)

    def _end(self, end: messages.End) -> None:
        if (generation := self._generations.pop(end.request, None)) is None:  # it was refused meanwhile
            return
        if generation in self._preparing:  # it is cancelled
            self._preparing.remove(generation)
        if end.state_hash:
            self._scheduler.cut_back(generation, end.kept_tokens)
            self._to_hash.append(generation)
            self._send_hashes()
        else:
            self._send_ended(generation, None, save=not generation.is_past(end.kept_tokens))

    def _send_hashes(self) -> bool:
        ready = [each for each in self._to_hash if each.slot is not None and each.pending == 0]
        for generation in ready:
            self._to_hash.remove(generation)
            assert generation.slot is not None
            state_hash = hash_state(self._backend, generation.slot, generation.places, generation.computed)
            self._send_ended(generation, state_hash, save=True)
        return bool(ready)

    def _send_ended(self, generation: Generation, state_hash: dict[str, str] | None, save: bool) -> None:
        self._pending.settle()
        self._channel.send(
            ROUTER,
            messages.Ended(generation.request, state_hash, generation.cached_tokens or 0, generation.lookups),
        )
        self._scheduler.remove(generation, save)
