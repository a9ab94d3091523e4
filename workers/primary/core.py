"""The primary's loop body. A step schedules a batch, runs the model over it, and commits the result."""

import time

from strata.kernels.graph.program import Pass
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.primary.batch_sizer import BatchSizer
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.chunk_sizer import ChunkSizer
from strata.workers.primary.grammar import Grammars
from strata.workers.primary.model_runner import ModelRunner
from strata.workers.primary.outputs import OutputProcessor
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, ScheduledBatch, Scoring, Sequence
from strata.workers.primary.speculation import suffix
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.primary.speculation.policy import Speculation
from strata.workers.primary.state_hash import hash_state
from strata.workers.primary.stats import Stats
from strata.workers.runner import Runner
from strata.workers.specs import ROUTER, SUPERVISOR, RunSpec


class EngineCore:
    """The device idles between two steps, so only what the next batch depends on happens there.
    Sending tokens and adding up statistics wait until the next pass has been launched."""

    def __init__(self, runner: Runner, run: RunSpec, channel: Channel) -> None:
        self._runner, self._run, self._channel = runner, run, channel
        self._outbox: list[messages.Message] = []  # for the router
        self.prefixes = PrefixCache(runner.storage, run.offloaded_bytes, run.reserved_pages, run.batch_job)
        chunk_sizer = (
            ChunkSizer(run.chunk, runner.refill_seconds, run.batch_job, runner.most_rows)
            if run.adaptive_chunk
            else None
        )
        batch_sizer = BatchSizer(runner) if run.batch_job else None
        self._scheduler = Scheduler(runner.storage, self.prefixes, chunk_sizer, batch_sizer)
        self._model = ModelRunner(runner)
        self._outputs = OutputProcessor(runner, self._outbox.append)
        self._grammars = Grammars()
        self._mtp = None
        if Pass.FOLLOW in runner.program.passes:
            self._mtp = MtpDrafter(self._model, runner.batch, self._warn)
        self._speculation = Speculation(run, self._scheduler, self._mtp) if run.speculation_rows > 1 else None
        self._stats = Stats(runner, run.pcie_share)
        runner.after_launch = self._flush

        self._requests: dict[int, Sequence] = {}
        # Requests that wait for their grammar to compile, or for the rest of their group (see Hold).
        self._preparing: dict[Generation, int] = {}
        self._holds_begun = self._holds_ended = 0
        self._to_hash: list[Generation] = []  # ended, but their state must be computed again first

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing)

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        began = time.perf_counter()
        batch = self._schedule()
        hashed = bool(self._to_hash) and self._send_hashes()
        if not batch.sequences:
            self._runner.drain()
            self._flush()
            return hashed

        counts = self._model.step(batch)
        launched = self._runner.launched_at
        if self._run.batch_job or not batch.decodes:
            self._scheduler.measure(batch, time.perf_counter() - launched)

        self._commit(batch)

        if self._speculation:
            if batch.decodes:
                self._speculation.measure(batch, time.perf_counter() - launched)
            self._speculation.start_chains(batch)
        self._stats.observe(batch, counts, time.perf_counter() - began)
        return True

    def handle(self, message: messages.Message) -> None:
        self._flush()
        match message:
            case messages.Start():
                self._start(message)
            case messages.Score():
                self._requests[message.request] = scoring = Scoring(
                    message.request, message.tokens, score=message
                )
                self._scheduler.add(scoring)
            case messages.Vocabulary():
                self._grammars.load(message)
            case messages.End():
                self._end(message)
            case messages.Hold(begins=True):
                self._holds_begun += 1
            case messages.Hold():
                self._holds_ended += 1
            case messages.AskStatistics():
                self._runner.drain()
                self._flush()
                load = self._scheduler.load(len(self._preparing))
                self._channel.send(SUPERVISOR, self._stats.report(message, load))
            case _:
                raise TypeError(f"the primary does not take {message!r}")

    def _schedule(self) -> ScheduledBatch:
        if self._preparing:
            self._queue_prepared()
        batch = self._scheduler.schedule()
        if self._speculation and batch.sequences:
            self._speculation.add_drafts(batch)
        return batch

    def _commit(self, batch: ScheduledBatch) -> None:
        """Takes the sampled tokens, and advances all state by the rows that turned out right."""
        self._outputs.process(batch)
        if not batch.decodes:  # a first token must not wait for a snapshot or an admission
            self._flush()
        if self._mtp and self._speculation:
            self._mtp.follow(batch, self._speculation.costs(batch).passes_pay)
        if self.prefixes.recurrent:
            self.prefixes.save_snapshots(batch)
            self._model.keep(batch)
        for finished in self._scheduler.commit(batch):
            del self._requests[finished.request]

    def _flush(self) -> None:
        for message in self._outbox:
            self._channel.send(ROUTER, message)
        self._outbox.clear()
        self._stats.update()

    def _warn(self, text: str) -> None:
        self._channel.send(SUPERVISOR, messages.Notice(text))

    def _start(self, start: messages.Start) -> None:
        sampler = Sampler(start, self._runner.program.vocabulary, self._grammars)
        generation = Generation(start.request, list(start.tokens), start=start, sampler=sampler)
        generation.arrival -= start.age_s
        if self._speculation and self._run.drafter != "mtp":
            generation.drafter = suffix.SuffixDrafter(start.tokens)
        self._requests[start.request] = generation
        self._preparing[generation] = self._holds_begun

    def _queue_prepared(self) -> None:
        for generation, holds in list(self._preparing.items()):
            if holds <= self._holds_ended and generation.sampler.ready:
                del self._preparing[generation]
                self._scheduler.add(generation)

    def _end(self, end: messages.End) -> None:
        match self._requests.pop(end.request, None):  # None if it has been refused or scored meanwhile
            case Generation() as generation:
                self._preparing.pop(generation, None)
                generation.stats.end(end.kept_tokens)
                if end.state_hash:
                    self._scheduler.cut_back(generation, end.kept_tokens)
                    self._to_hash.append(generation)
                    self._send_hashes()
                else:
                    self._send_ended(generation, snapshot=not generation.is_past(end.kept_tokens))
            case Scoring() as scoring:
                self._send_ended(scoring, snapshot=False)

    def _send_hashes(self) -> bool:
        """Returns whether any was ready."""
        ready = [each for each in self._to_hash if each.slot is not None and each.pending == 0]
        for generation in ready:
            self._to_hash.remove(generation)
            assert generation.slot is not None
            state_hash = hash_state(
                self._runner.storage, generation.slot, generation.page_table, generation.computed
            )
            self._send_ended(generation, snapshot=True, state_hash=state_hash)
        return bool(ready)

    def _send_ended(
        self, sequence: Sequence, snapshot: bool, state_hash: dict[str, str] | None = None
    ) -> None:
        self._flush()
        self._channel.send(ROUTER, sequence.stats.ended(sequence.request, state_hash))
        self._scheduler.remove(sequence, snapshot)
