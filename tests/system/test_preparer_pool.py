"""The work on a request's behalf is bounded, and no job waits for a slow one."""

import os
import select
import signal

import msgspec
import psutil
import pytest
from chat_formats import byte_tokenizer

from strata.shm import limits
from strata.workers import messages
from strata.workers.request import Request
from strata.workers.router import pool
from strata.workers.router.preparer import Prepared, Preparer

TEMPLATE = (
    "{% if endless %}{% for a in range(9**5) %}{% for b in range(9**5) %}{% endfor %}{% endfor %}{% endif %}"
    "{{ power ** (power ** power) > 0 if power }}{{ messages[0].content }}"
)
HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"template_variables": {"endless": True}}


class Jobs:
    def __init__(self):
        self.replies = {}
        self.pool = pool.PreparerPool(Preparer(byte_tokenizer(TEMPLATE), 64), self.replies.__setitem__)

    def submit(self, number, **fields):
        self.pool.submit(messages.Generate(number, msgspec.json.encode(Request(messages=HI, **fields))))

    def reply(self, number):
        while number not in self.replies:
            self.pool.advance(select.select(self.pool.descriptors, [], [], 0.01)[0])
        return self.replies[number]


@pytest.fixture
def start(monkeypatch):
    started = []

    def start(step_seconds):
        monkeypatch.setattr(limits, "STEP_SECONDS", step_seconds)
        monkeypatch.setattr(pool, "_QUICK_S", 0.02)
        started.append(Jobs())
        return started[0]

    yield start
    started[0].pool.close()


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        (ENDLESS, "template_limit"),
        ({"template_variables": {"power": 9}}, "template_limit"),  # one call of native code
        ({"schema": {"type": "string", "pattern": r"\p{L}" * 42_000}}, "invalid_schema"),
    ],
)
def test_a_step_that_takes_too_long_fails_its_request_alone(start, fields, code):
    jobs = start(0.3)
    jobs.submit(0, **fields)
    jobs.submit(1)
    assert isinstance(jobs.reply(1), Prepared)
    assert jobs.reply(0).code == code


def test_quick_jobs_pass_any_number_of_slow_ones_which_end_when_cancelled(start):
    others = set(psutil.Process().children())
    jobs = start(60)
    for number in range(7):
        jobs.submit(number, **ENDLESS)
    jobs.submit(7)
    for number in (0, 6):  # one that will be running, and one that waits
        jobs.pool.advance([])
        jobs.pool.cancel(number)
    jobs.pool.cancel(1)
    jobs.pool.cancel(2)
    assert isinstance(jobs.reply(7), Prepared)
    for number in (3, 4, 5):
        jobs.pool.cancel(number)
    while jobs.pool.descriptors:  # a job that has only just started ends when its quick turn does
        jobs.pool.advance(select.select(jobs.pool.descriptors, [], [], 0.01)[0])
    assert list(jobs.replies) == [7] and len(set(psutil.Process().children()) - others) <= 1


def test_a_job_does_not_wait_for_a_turn_of_each_slow_one_before_it(start, monkeypatch):
    jobs, started, begin = start(60), [], pool._Child.start
    monkeypatch.setattr(
        pool._Child, "start", lambda child, job: started.append(job.request) or begin(child, job)
    )
    for number in range(100):
        jobs.submit(number, **ENDLESS)
    jobs.submit(100)
    assert isinstance(jobs.reply(100), Prepared) and started[:2] == [0, 100]


def test_slow_jobs_beyond_the_limit_wait_their_turn(start, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_SLOW_JOBS", 1)
    jobs = start(0.2)
    for number in range(3):
        jobs.submit(number, **ENDLESS)
    assert all("CPU time" in jobs.reply(number).message for number in range(3))


def test_a_child_that_was_killed_is_replaced(start):
    others = set(psutil.Process().children())
    jobs = start(60)
    (child,) = set(psutil.Process().children()) - others
    child.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    jobs.submit(0)
    assert isinstance(jobs.reply(0), Prepared)
