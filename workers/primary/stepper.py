"""Takes one step at a time: fills a window, runs it, and commits what it picked."""

import time
from typing import Any

from strata.shm.errors import InputError
from strata.workers import messages as mail
from strata.workers.post import Post
from strata.workers.primary import drafters
from strata.workers.primary.books import Books
from strata.workers.primary.device import Device
from strata.workers.primary.ledger import Ledger
from strata.workers.primary.pace import Pace
from strata.workers.primary.pages import PageStore
from strata.workers.primary.passes import Passes
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, Part, Scoring, Sequence
from strata.workers.primary.speculation import Speculation
from strata.workers.primary.state_hash import hash_state
from strata.workers.specs import ROUTER, SUPERVISOR, RunSpec


class Stepper:
    def __init__(self, device: Device, store: PageStore, run: RunSpec, post: Post) -> None:
        self._backend, self._picks = device.backend, device.backend.window.picks
        self._picked_tokens = self._picks["token"]
        self._vocabulary = device.backend.program.vocabulary
        self._run = run
        self._post = post
        self._passes = Passes(device)
        pace = Pace(run.chunk, self._passes.refill_seconds) if run.paced else None
        self._scheduler = Scheduler(device.backend, store, pace)
        self._speculation = Speculation(run, self._scheduler)
        self._ledger = Ledger(device, run.pcie_share)
        self._books = Books(self._ledger, post)
        self._generations: dict[int, Generation] = {}
        self._preparing: list[Generation] = []  # their grammars may still be compiling
        self._to_hash: list[Generation] = []  # ended, but their state is not all there

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing)

    def handle(self, message: mail.Message) -> None:
        self._books.settle()
        match message:
            case mail.Start():
                self._start(message)
            case mail.Score():
                logits = bytearray() if message.logits else None
                self._scheduler.add(Scoring(message.request, message.tokens, logits=logits))
            case mail.End():
                self._end(message)
            case mail.AskStatistics():
                running, waiting, used_pages = self._scheduler.counts
                self._post.send(
                    SUPERVISOR,
                    self._ledger.statistics(message, running, waiting + len(self._preparing), used_pages),
                )
            case _:
                raise TypeError(f"the primary does not take {message!r}")

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        began = time.perf_counter()
        if self._preparing:
            self._add_prepared()
        parts, room = self._scheduler.next_window()
        hashed = bool(self._to_hash) and self._send_hashes()
        if not parts:
            self._books.settle()
            return hashed
        if self._run.window > 1:
            self._speculation.add_drafts(parts, room)
        rows, advance = self._passes.launch_step(parts)

        launched, decodes = time.perf_counter(), parts[-1].decodes
        self._books.settle()
        self._ledger.open_round(rows, advance)
        self._passes.wait()

        seconds = time.perf_counter() - launched
        self._ledger.tally()
        if not decodes:
            self._scheduler.measure(parts, rows, seconds)
        elif self._run.window > 1:
            self._speculation.measure(len(parts), rows - len(parts), seconds)
        self._commit(parts)
        self._books.enter(parts)
        if not decodes:  # a first token does not wait while the next prompts are admitted
            self._books.settle()
        self._ledger.add_seconds(decodes, time.perf_counter() - began)
        return True

    def _add_prepared(self) -> None:
        for generation in [each for each in self._preparing if each.sampler.ready]:
            self._preparing.remove(generation)
            self._scheduler.add(generation)

    def _start(self, start: mail.Start) -> None:
        try:
            sampler = Sampler(start, self._vocabulary, self._run.model_path)
        except InputError as error:
            self._post.send(ROUTER, mail.Refused(start.request, error.code, str(error), bad_input=True))
            return
        drafter = drafters.SuffixDrafter(start.tokens) if self._run.window > 1 else None
        generation = Generation(
            start.request, list(start.tokens), start=start, sampler=sampler, drafter=drafter
        )
        self._generations[start.request] = generation
        self._preparing.append(generation)

    def _commit(self, parts: list[Part]) -> None:
        output = 0
        for part in parts:
            sequence = part.sequence
            if isinstance(sequence, Generation):
                self._take_picks(sequence, part, output)
            elif isinstance(sequence, Scoring):
                self._take_scores(sequence, part, output)
            output += part.outputs
            self._scheduler.commit(sequence, part.committed)
            if part.last_word:
                self._scheduler.remove(sequence)
                self._generations.pop(sequence.request, None)

    def _take_picks(self, generation: Generation, part: Part, output: int) -> None:
        start = generation.start
        for index in range(part.outputs):
            if (token := self._picked_tokens.item(output + index)) < 0:
                part.last_word = _not_finite(generation, generation.computed + part.rows + index)
                return
            try:
                generation.sampler.accept(token)
            except InputError as error:
                part.last_word = mail.Refused(start.request, error.code, str(error), bad_input=True)
                return
            generation.tokens.append(token)
            if generation.drafter:
                generation.drafter.accept(token)
            wanted = start.draw.logprobs
            logprobs = None if wanted is None else self._logprobs(self._picks[output + index], wanted)
            part.picked.append((token, logprobs))
            if token in start.stop_ids or generation.generated == start.max_tokens:
                generation.finish(generation.generated)
                break
            if index == len(part.drafts) or part.drafts[index] != token:
                break
        part.committed = part.rows + max(len(part.picked) - 1, 0)

    def _logprobs(self, pick: Any, alternatives: int) -> mail.TokenLogprobs:
        top = pick["alternatives"][: min(alternatives, self._vocabulary)].tolist()
        return mail.TokenLogprobs(int(pick["token"]), float(pick["logprob"]), top)

    def _take_scores(self, scoring: Scoring, part: Part, output: int) -> None:
        picks = self._picks[output : output + part.outputs]
        if picks["token"].min() < 0:
            part.last_word = _not_finite(scoring, scoring.computed + int(picks["token"].argmin()) + 1)
            return
        scoring.logprobs += picks["logprob"].tolist()
        if scoring.logits is not None:
            scoring.logits += self._backend.read_logits(output, len(picks)).data
        part.committed = part.rows
        if scoring.pending == part.rows:
            logits = None if scoring.logits is None else bytes(scoring.logits)
            part.last_word = mail.Scored(scoring.request, scoring.logprobs[:-1], logits)

    def _end(self, end: mail.End) -> None:
        if (generation := self._generations.pop(end.request, None)) is None:  # it was refused meanwhile
            return
        if generation in self._preparing:  # it is cancelled
            self._preparing.remove(generation)
        if end.state_hash:
            generation.finish(end.kept_tokens)
            self._to_hash.append(generation)
            self._send_hashes()
        else:
            self._send_ended(generation, None)

    def _send_hashes(self) -> bool:
        ready = [each for each in self._to_hash if each.slot is not None and each.pending == 0]
        for generation in ready:
            self._to_hash.remove(generation)
            assert generation.slot is not None
            state = hash_state(self._backend, generation.slot, generation.places, generation.computed)
            self._send_ended(generation, state)
        return bool(ready)

    def _send_ended(self, generation: Generation, state_hash: dict[str, str] | None) -> None:
        self._books.settle()
        self._scheduler.remove(generation)
        self._post.send(ROUTER, mail.Ended(generation.request, state_hash, generation.cached_tokens or 0))


def _not_finite(sequence: Sequence, tokens: int) -> mail.Refused:
    text = f"the logits after {tokens} tokens are not finite; the model file may be damaged"
    return mail.Refused(sequence.request, "not_finite", text)
