"""Runs the preparer in child processes, under limits on CPU time and memory.

A template is a program, and a schema can take any time to compile. Only a process can be stopped at any
point, and run out of memory or stack alone. A child is a fork of the router, so it has the tokenizer already.
"""

import contextlib
import mmap
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, get_args

import msgspec

from strata.shm import limits
from strata.workers import messages
from strata.workers.router.preparer import Prepared, Preparer, Step

Job = messages.Generate | messages.Tokenize
Reply = Prepared | messages.Tokenized | messages.Refused

_QUICK_S = 0.25  # after this, a job is slow, and the next one gets another child
_MAX_SLOW_JOBS = 4  # a further one is stopped, and starts over when one of these has ended
_STEPS: tuple[Step, ...] = get_args(Step)
_FAILURES = {
    "request": ("request_too_large", "reading the request"),
    "template": ("template_limit", "the chat template"),
    "tokens": ("request_too_large", "tokenizing the text"),
    "schema": ("invalid_schema", "compiling the schema"),
}


class PreparerPool:
    """Jobs run one at a time and in order, so long as each is quick. A slow one is set aside."""

    def __init__(self, preparer: Preparer, deliver: Callable[[int, Reply], None]) -> None:
        self._preparer, self._deliver = preparer, deliver
        self._waiting: deque[Job] = deque()
        self._postponed: deque[Job] = deque()  # known to be slow
        self._idle: _Child | None = _Child(preparer)
        self._quick: _Child | None = None
        self._slow: list[_Child] = []
        self._cancelled: set[int] = set()  # of the waiting jobs and the quick one

    @property
    def descriptors(self) -> list[int]:
        """Those on which a reply may come."""
        return [child.pipe.fileno() for child in self._busy]

    @property
    def deadline(self) -> float | None:
        """When `advance` is due, even if no reply has come."""
        return self._quick.began + _QUICK_S if self._quick else None

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def cancel(self, request: int) -> None:
        """The job must not have been delivered. It never will be."""
        for child in self._slow:
            if child.job.request == request:
                self._slow.remove(child)
                child.kill()
                return
        for job in self._postponed:
            if job.request == request:
                self._postponed.remove(job)
                return
        self._cancelled.add(request)

    def advance(self, readable: list[int]) -> None:
        """Delivers the replies that have come, and starts the jobs that can start."""
        for child in [each for each in self._busy if each.pipe.fileno() in readable]:
            self._take_reply(child)
        if self._quick and time.perf_counter() >= self._quick.began + _QUICK_S:
            self._set_aside(self._quick)
        while self._postponed and len(self._slow) < _MAX_SLOW_JOBS:
            self._slow.append(self._start(self._postponed.popleft()))
        while self._waiting and not self._quick:
            if not self._was_cancelled(job := self._waiting.popleft()):
                self._quick = self._start(job)

    def close(self) -> None:
        for child in filter(None, [self._idle, *self._busy]):
            child.kill()

    @property
    def _busy(self) -> list["_Child"]:
        return [*self._slow, self._quick] if self._quick else self._slow

    def _start(self, job: Job) -> "_Child":
        child, self._idle = self._idle, None
        if child and child.pipe.poll():  # something has killed it
            child.kill()
            child = None
        child = child or _Child(self._preparer)
        child.start(job)
        return child

    def _take_reply(self, child: "_Child") -> None:
        if child is self._quick:
            self._quick = None
        else:
            self._slow.remove(child)
        reply = child.reply()
        if not child.pipe.closed:
            if self._idle:  # keep the child that just worked: it may have built the vocabulary for grammars
                self._idle.kill()
            self._idle = child
        if not self._was_cancelled(child.job):
            self._deliver(child.job.request, reply)

    def _set_aside(self, child: "_Child") -> None:
        self._quick = None
        # Slow jobs tend to come in runs, such as the samples of one request. Going on from the queue's
        # other end spares a later job the wait for the whole run.
        self._waiting.reverse()
        if self._was_cancelled(child.job):
            child.kill()
        elif len(self._slow) < _MAX_SLOW_JOBS:
            self._slow.append(child)
        else:
            child.kill()
            self._postponed.append(child.job)

    def _was_cancelled(self, job: Job) -> bool:
        found = job.request in self._cancelled
        self._cancelled.discard(job.request)
        return found


class _Child:
    def __init__(self, preparer: Preparer) -> None:
        self.pipe, childs_end = Pipe()
        self._step = mmap.mmap(-1, 1)  # shared, so that it outlasts the child
        self._pid = os.fork()
        if self._pid == 0:
            self._serve(preparer, childs_end)
        childs_end.close()

    def start(self, job: Job) -> None:
        self.job = job
        with contextlib.suppress(OSError):  # it has died, as `reply` will find
            self.pipe.send_bytes(msgspec.msgpack.encode(job))
        self.began = time.perf_counter()

    def reply(self) -> Reply:
        try:
            reply: Reply = _REPLIES.decode(self.pipe.recv_bytes())
        except (EOFError, OSError):
            limit = limits.exceeded(self.kill())
            code, work = _FAILURES[_STEPS[self._step[0]]]
            return messages.Refused(self.job.request, code, f"{work} took more than {limit}", bad_input=True)
        return reply

    def kill(self) -> int:
        """Returns the exit code."""
        self.pipe.close()
        os.kill(self._pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _serve(self, preparer: Preparer, pipe: Connection) -> NoReturn:
        try:
            limits.confine(pipe.fileno())
            while True:
                job = _JOBS.decode(pipe.recv_bytes())
                reply = msgspec.msgpack.encode(self._run(preparer, job))
                signal.setitimer(signal.ITIMER_PROF, 0)
                pipe.send_bytes(reply)
        finally:
            os._exit(1)  # never back into the router's code

    def _run(self, preparer: Preparer, job: Job) -> Reply:
        try:
            return preparer.run(job, self._begin)
        except MemoryError:
            raise
        except Exception as error:  # such as a schema in which a keyword has a value of the wrong kind
            code, work = _FAILURES[_STEPS[self._step[0]]]
            return messages.Refused(job.request, code, f"{work} failed: {error!r:.300}", bad_input=True)

    def _begin(self, step: Step, characters: int) -> None:
        self._step[0] = _STEPS.index(step)
        limits.allow_time(characters)


_JOBS: msgspec.msgpack.Decoder[Job] = msgspec.msgpack.Decoder(Job)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
