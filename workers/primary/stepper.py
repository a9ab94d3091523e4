"""Takes one step at a time: fills a window, runs it, and commits what it picked."""

import time
from typing import Any

from numpy.typing import NDArray

from strata.shm.errors import InputError
from strata.workers import messages as mail
from strata.workers.post import Post
from strata.workers.primary import drafters
from strata.workers.primary.device import Device
from strata.workers.primary.ledger import Ledger
from strata.workers.primary.pages import PageStore
from strata.workers.primary.sampler import Sampler
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, Part, Scoring, Sequence
from strata.workers.primary.speculation import Speculation
from strata.workers.primary.state_hash import hash_state
from strata.workers.specs import ROUTER, SUPERVISOR, RunSpec


class Stepper:
    def __init__(self, device: Device, store: PageStore, run: RunSpec, post: Post) -> None:
        self._backend, self._exchange, self._window = device.backend, device.exchange, device.backend.window
        self._vocabulary = device.backend.program.vocabulary
        self._run = run
        self._post = post
        self._scheduler = Scheduler(device.backend, store)
        self._speculation = Speculation(run, self._scheduler)
        self._ledger = Ledger(device, run.pcie_share)
        self._generations: dict[int, Generation] = {}
        self._preparing: list[Generation] = []  # their grammars may still be compiling
        self._to_hash: list[Generation] = []  # ended, but their state is not all there
        self._step = 0

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing)

    def handle(self, message: mail.Message) -> None:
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
        for generation in [each for each in self._preparing if each.sampler.ready]:
            self._preparing.remove(generation)
            self._scheduler.add(generation)
        parts = self._scheduler.next_window()
        hashed = self._send_hashes()
        if not parts:
            return hashed
        decodes = all(
            isinstance(p.sequence, Generation) and p.sequence.generated and p.rows == 1 for p in parts
        )
        if self._run.window > 1:
            self._speculation.add_drafts(parts)
        rows, advance = self._fill_window(parts), max(part.rows for part in parts)

        self._backend.prepare(rows)
        launched = time.perf_counter()
        self._exchange.start_step(self._step, advance, self._backend.loan_bytes)
        self._backend.run()
        self._exchange.finish_step(self._step)
        if decodes:
            self._speculation.measure(len(parts), rows - len(parts), time.perf_counter() - launched)

        tokens, lookups = self._commit(parts, self._ledger.tally(rows, advance))
        self._ledger.add_round(decodes, rows, tokens, lookups, time.perf_counter() - began)
        return True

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

    def _fill_window(self, parts: list[Part]) -> int:
        window, row, output = self._window, 0, 0
        for part in parts:
            sequence, start = part.sequence, part.sequence.computed
            end = row + part.rows + len(part.drafts)
            window.tokens[row:end] = sequence.tokens[start : start + part.rows] + part.drafts
            window.positions[row:end] = range(start, start + end - row)
            assert sequence.slot is not None
            window.slots[row:end] = sequence.slot
            for index in range(part.outputs):
                if isinstance(sequence, Generation):
                    sequence.sampler.describe(
                        window, output + index, end - part.outputs + index, part.drafts[:index]
                    )
                else:
                    target = sequence.tokens[min(start + index + 1, len(sequence.tokens) - 1)]
                    window.outputs[output + index] = (0, row + index, target, 0, 0, 1, 0, 1, False, 0, 0)
            row, output = end, output + part.outputs
        self._step = self._step % 0xFFFFFFFF + 1  # never 0, which a fresh doorbell shows
        window.seal(row, output, self._step)
        return row

    def _commit(self, parts: list[Part], by_row: NDArray[Any]) -> tuple[int, mail.Lookups]:
        """Returns the rows that were kept, and all rows' lookups."""
        row, output, kept, all_lookups = 0, 0, 0, mail.Lookups()
        for part in parts:
            sequence, end = part.sequence, row + part.rows + len(part.drafts)
            lookups = mail.Lookups(*by_row[row:end].sum(axis=0).tolist())
            picks = self._window.picks[output : output + part.outputs]
            if isinstance(sequence, Generation):
                sequence.lookups += lookups
                kept += self._commit_generation(sequence, part, picks)
            elif isinstance(sequence, Scoring):
                kept += self._commit_scoring(sequence, picks, output)
            row, output, all_lookups = end, output + part.outputs, all_lookups + lookups
        return kept, all_lookups

    def _commit_generation(self, generation: Generation, part: Part, picks: NDArray[Any]) -> int:
        start, accepted, stopped = generation.start, 0, False
        for index, token in enumerate(picks["token"].tolist()):
            if token < 0:
                self._refuse(generation, _not_finite(generation, generation.computed + part.rows + index))
                return 0
            try:
                generation.sampler.accept(token)
            except InputError as error:
                self._refuse(generation, mail.Refused(start.request, error.code, str(error), bad_input=True))
                return 0
            generation.tokens.append(token)
            if generation.drafter:
                generation.drafter.accept(token)
            logprobs = (
                None if start.draw.logprobs is None else self._logprobs(picks[index], start.draw.logprobs)
            )
            self._post.send(ROUTER, mail.Token(generation.request, token, generation.lookups, logprobs))
            generation.lookups = mail.Lookups()
            stopped = token in start.stop_ids or generation.generated == start.max_tokens
            if stopped or part.drafts[index : index + 1] != [token]:
                break
            accepted += 1
        self._ledger.drafts.offered += len(part.drafts)
        self._ledger.drafts.accepted += accepted
        self._scheduler.commit(generation, part.rows + accepted)
        if stopped:
            generation.finish(generation.generated)
        return part.rows + accepted

    def _logprobs(self, pick: Any, alternatives: int) -> mail.TokenLogprobs:
        top = pick["alternatives"][: min(alternatives, self._vocabulary)].tolist()
        return mail.TokenLogprobs(int(pick["token"]), float(pick["logprob"]), top)

    def _commit_scoring(self, scoring: Scoring, picks: NDArray[Any], first_output: int) -> int:
        if picks["token"].min() < 0:
            self._refuse(scoring, _not_finite(scoring, scoring.computed + int(picks["token"].argmin()) + 1))
            return 0
        scoring.logprobs += picks["logprob"].tolist()
        if scoring.logits is not None:
            row_bytes = 4 * self._vocabulary
            start = self._backend.address_of(self._backend.program.logits) + first_output * row_bytes
            scoring.logits += self._backend.read(start, len(picks) * row_bytes).data
        self._scheduler.commit(scoring, len(picks))
        if scoring.pending == 0:
            logits = None if scoring.logits is None else bytes(scoring.logits)
            self._post.send(ROUTER, mail.Scored(scoring.request, scoring.logprobs[:-1], logits))
            self._scheduler.remove(scoring)
        return len(picks)

    def _refuse(self, sequence: Sequence, refusal: mail.Refused) -> None:
        self._scheduler.remove(sequence)
        self._generations.pop(sequence.request, None)
        self._post.send(ROUTER, refusal)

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
            self._send_ended(generation, hash_state(self._backend, generation.places, generation.computed))
        return bool(ready)

    def _send_ended(self, generation: Generation, state_hash: dict[str, str] | None) -> None:
        self._scheduler.remove(generation)
        self._post.send(ROUTER, mail.Ended(generation.request, state_hash, generation.cached_tokens or 0))


def _not_finite(sequence: Sequence, tokens: int) -> mail.Refused:
    text = f"the logits after {tokens} tokens are not finite; the model file may be damaged"
    return mail.Refused(sequence.request, "not_finite", text)
