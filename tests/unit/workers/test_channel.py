import itertools
import random
import secrets

import pytest

from strata.workers.channel import Channel
from strata.workers.messages import Cancel, Stop


@pytest.fixture
def open_channel():
    posts = []

    def open_channel(run_id, name):
        posts.append(Channel(run_id, name))
        return posts[-1]

    yield open_channel
    for channel in posts:
        channel.close()


def test_mail_waits_in_order_for_a_late_receiver(open_channel):
    run_id = secrets.token_hex(8)
    sender = open_channel(run_id, "early")
    for request in range(5000):  # far above ZeroMQ's default limit
        sender.send("late", Cancel(request))
    receiver = open_channel(run_id, "late")
    assert [receiver.receive(10) for _ in range(5000)] == [Cancel(request) for request in range(5000)]
    assert receiver.receive(0) is None


def test_runs_do_not_share_mail(open_channel):
    ours, theirs = (open_channel(secrets.token_hex(8), "router") for _ in range(2))
    ours.send("router", Stop())
    assert ours.receive(10) == Stop()
    assert theirs.receive(0.1) is None


def test_a_look_without_waiting_finds_mail_after_any_earlier_receive(open_channel):
    channel, draws = open_channel(secrets.token_hex(8), "primary"), random.Random(0)
    numbers = itertools.count()
    for _ in range(300):
        burst = [Cancel(next(numbers)) for _ in range(draws.randint(1, 3))]
        for message in burst:
            channel.send("primary", message)
        for message in burst:
            timeout_s = draws.choice([0, 0, 10, None])
            while (received := channel.receive(timeout_s)) is None:
                pass
            assert received == message
        assert channel.receive(draws.choice([0, 0, 0.001])) is None
