"""More devices change no bit, take their part of the work, and fail by name."""

import signal
import time

import psutil
import pytest
from running import settings, wait_until
from topologies import DEVICES, customize_workers, devices, mixed_model, outcome, random_ids, scripted_drafts

from strata.pipeline import Engine, StrataError

LAYERS, TOP_K = 3, 4
COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "cpu__threads": 1}
REQUESTS = [
    (random_ids(1, seed=1), {"temperature": 1, "seed": 2, "max_tokens": 24}),
    (random_ids(50, seed=3), {}),
    (random_ids(230, seed=4), {}),
]


def answer(engine):
    return [engine.generate(prompt, **options) for prompt, options in REQUESTS]


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module", params=DEVICES)
def one_device(request, model):
    """The kind of device, and the answers of one alone, without drafts."""
    overrides = settings(model, devices(request.param, "primary 100%"), speculation__drafter="none", **COMMON)
    with Engine(overrides=overrides) as engine:
        return request.param, answer(engine)


@pytest.mark.parametrize(
    ("roles", "share"),
    [
        (["primary 25%", "helper 40%"], "auto"),
        (["primary 25%", "peer 40%"], 0.5),
        (["primary 15%", "helper 15%", "helper 25%", "helper 15%"], 0.0),
        (["primary 25%", "stage 50%"], "auto"),
        (["stage 20%", "peer 40%", "primary 20%", "helper 40%"], 1.0),
    ],
    ids=["helper", "peer", "three helpers", "stage", "every role"],
)
def test_roles_change_no_bit_in_decode_drafts_or_prompts(
    one_device, model, monkeypatch, tmp_path, roles, share
):
    backend, expected = one_device
    scripted_drafts(monkeypatch, tmp_path, [prompt for prompt, _ in REQUESTS])(expected, wrong_every=3)
    topology = devices(backend, *roles)
    if len(roles) == 4:  # the last is a helper, which need not be of its primary's kind
        topology["device.3.backend"] = "cpu"
    overrides = settings(model, topology, planner__pcie_share=share, prefill__chunk=100, **COMMON)
    with Engine(overrides=overrides) as engine:
        results = answer(engine)
        statistics = engine.statistics()
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert statistics.drafts.offered > statistics.drafts.accepted > 0
    lookups = statistics.prompt.lookups + statistics.decode.lookups
    assert lookups.total == (statistics.prompt.rows + statistics.decode.rows) * TOP_K * LAYERS
    assert lookups.total == sum(result.lookups.total for result in results)

    helpers = statistics.helpers
    assert [(each.worker, each.direct) for each in helpers] == [
        (f"{role}{number}", role == "peer")
        for number, (role, _) in enumerate(map(str.split, roles))
        if role in ("helper", "peer")
    ]
    assert all(each.lookups and each.filled_bytes for each in helpers)
    assert sum(each.lookups for each in helpers) == lookups.other_gpu
    assert (
        bool(statistics.prompt.lookups.other_gpu)
        == bool(statistics.decode.lookups.other_gpu)
        == bool(helpers)
    )


@pytest.mark.gpu
def test_a_long_chunk_goes_through_a_gpu_helper_in_several_rounds(model):
    outcomes = []
    for roles in (["primary 100%"], ["primary 0%", "helper 50%", "peer 50%"]):
        changes = {"model__context": 8192, "prefill__chunk": 6000}
        with Engine(overrides=settings(model, devices("cuda", *roles), **COMMON, **changes)) as engine:
            outcomes.append(outcome(engine.generate(random_ids(6000, seed=0))))
            helpers = engine.statistics().helpers
    assert outcomes[0] == outcomes[1]
    assert min(each.lookups for each in helpers) > 2 * 4096 * LAYERS


REFUSE_ACCESS = """
import sys
if sys.orig_argv[-1] == "peer1":
    from strata.kernels.offload.helper import Helper
    def refuse(*_):
        raise OSError("GPU 1 has no peer access to GPU 0")
    Helper.reach_primary = refuse
"""


def test_a_peer_without_access_helps_and_what_it_holds_is_never_fetched(
    one_device, model, tmp_path, monkeypatch, capfd
):
    backend, expected = one_device
    customize_workers(monkeypatch, tmp_path, REFUSE_ACCESS)
    overrides = settings(
        model, devices(backend, "primary 0%", "peer 100%"), planner__pcie_share=1.0, **COMMON
    )
    with Engine(overrides=overrides) as engine:
        results = answer(engine)
        assert not engine.statistics().helpers[0].direct
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(result.lookups.other_gpu == result.lookups.total for result in results)
    (notice,) = [line for line in capfd.readouterr().err.splitlines() if "works as a helper" in line]
    assert "peer1" in notice and "no peer access" in notice


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(
    "roles",
    [["primary 0%", "helper 100%"], ["primary 0%", "peer 100%"], ["primary 0%", "stage 0%"]],
    ids=["helper", "peer", "stage"],
)
def test_a_device_killed_inside_a_step_fails_the_run_at_once_and_by_name(model, backend, roles):
    name = f"{roles[1].split()[0]}1"
    with Engine(overrides=settings(model, devices(backend, *roles), supervisor__patience_s=600)) as engine:
        workers = {worker: psutil.Process(pid) for worker, pid in engine.health().pids.items()}
        workers[name].suspend()  # no step can end without it
        future = engine.submit([5, 6, 7])
        time.sleep(0.3)
        assert not future.done()
        workers[name].send_signal(signal.SIGKILL)
        assert f"the {name} worker (pid {workers[name].pid}) was killed" in str(future.exception(10))
        assert wait_until(lambda: not any(worker.is_running() for worker in workers.values()), 10)
        with pytest.raises(StrataError, match=name):
            engine.generate([5])


NEVER_SERVE = """
import sys, time
if sys.orig_argv[-1] == "helper1":
    from strata.kernels.offload.helper import Helper
    Helper.serve = lambda _: time.sleep(60)
"""


def test_a_helper_that_lives_but_does_not_answer_is_blamed_and_not_its_primary(model, tmp_path, monkeypatch):
    customize_workers(monkeypatch, tmp_path, NEVER_SERVE)
    topology = devices("cpu", "primary 0%", "helper 50%") | {"planner.pcie_share": 1.0}
    with (
        Engine(overrides=settings(model, topology, supervisor__patience_s=3)) as engine,
        pytest.raises(StrataError, match="the helper1 worker did not answer within 3 s"),
    ):
        engine.generate(random_ids(200, seed=0))
