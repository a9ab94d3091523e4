"""Runs a job's rows on a Ray cluster, with one engine in each actor. This process still writes the output."""

import contextlib
import importlib.util
import itertools
import logging
import math
import re
import signal
import socket
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import numpy as np

from strata.model.gguf.reader import GgufFile
from strata.pipeline import display
from strata.pipeline.batch.answerer import Batch
from strata.pipeline.batch.answering import answer_rows
from strata.pipeline.batch.job import Runner, find_model
from strata.pipeline.batch.local_ray import confined_to_loopback
from strata.pipeline.batch.outputs.result_rows import Outcome
from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.state import hash_model
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.launch import machine
from strata.shm.errors import InputError, StrataError

_HOST_AND_PORT = re.compile(r"([\w.-]+):(\d+)")
# A task's rows come back together. Large tasks keep an engine's batches full, and small ones lose less.
_MIN_TASK_ROWS, _CPU_TASK_ROWS, _GPU_TASK_ROWS = 32, 128, 512
_RESTARTS = 5  # for each actor, so that a row or a node that always kills one ends the job
_CALLS_PER_ACTOR = 2  # the second fills the slots while the first waits for its longest answer


@dataclass(frozen=True)
class Share:
    """How many actors run, and what each of them takes."""

    actors: int
    cpus: int
    gpus: int

    def places(self, nodes: list[dict[str, float]]) -> int:
        """For how many such actors the nodes have room."""
        needs = {kind: count for kind, count in (("CPU", self.cpus), ("GPU", self.gpus)) if count}
        return sum(min(int(node.get(kind, 0) // count) for kind, count in needs.items()) for node in nodes)


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise InputError("--ray needs Ray Data, which comes with this package's ray extra")


@contextlib.contextmanager
def ray_runner(config: Config, address: str, actors: int | None, rows_left: int) -> Iterator[Runner]:
    model = GgufFile(find_model(config))
    with contextlib.ExitStack() as joined:
        options = joined.enter_context(confined_to_loopback()) if address == "local" else {}
        import ray  # only now, as it reads its environment variables on import

        joined.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray's notices are not result rows
        joined.callback(ray.shutdown)
        try:
            if place := _HOST_AND_PORT.fullmatch(address):  # Ray would retry for many minutes
                socket.create_connection((place[1], int(place[2])), config.supervisor.patience_s).close()
            ray.init(
                address, **options, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
        except (OSError, OverflowError, ValueError, RuntimeError) as error:
            raise StrataError(f"cannot join the Ray cluster at {address}: {error}") from None
        share = divide(config, _living_nodes(), actors)
        display.say(f"Ray actors: {share.actors}; CPUs for each: {share.cpus}; GPUs for each: {share.gpus}")
        if not share.gpus and config.device is None:
            config = Config.load(config, {"device": []})
        pool = _Pool(config, hash_model(model), share, rows_left)
        yield Runner(model, "cuda" if share.gpus else "cpu", pool.answer, pool.model_hash)


def _living_nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def divide(config: Config, nodes: list[dict[str, float]], actors: int | None) -> Share:
    """Refuses what the cluster cannot hold, since Ray would wait for it for ever."""
    if config.device is None:
        gpus = int(any(node.get("GPU", 0) >= 1 for node in nodes))
    else:
        gpus = sum(device.is_gpu for device in config.device)
    usable = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]
    actors = actors or max(1, Share(1, 1, gpus).places(nodes) if gpus else len(usable))
    most_cpus = int(max((node["CPU"] for node in usable), default=0))
    choices = range(most_cpus, 0, -1) if config.cpu.threads == "auto" else [config.cpu.threads]
    for cpus in choices:
        if (share := Share(actors, cpus, gpus)).places(nodes) >= actors:
            return share
    each = f"{1 if config.cpu.threads == 'auto' else config.cpu.threads} CPUs and {gpus} GPUs"
    totals = " and ".join(f"{sum(node.get(kind, 0) for node in nodes):g} {kind}s" for kind in ("CPU", "GPU"))
    raise InputError(f"{actors} actors need {each} each, and the cluster has {totals} on {len(nodes)} nodes")


@dataclass(frozen=True)
class _Pool:
    config: Config
    model_hash: str
    share: Share
    rows_left: int

    def answer(self, rows: Iterable[Row], started: datetime) -> Generator[Outcome, None, None]:
        import ray
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        strategy = ray.data.ActorPoolStrategy(
            size=self.share.actors,
            max_tasks_in_flight_per_actor=_CALLS_PER_ACTOR,
            max_concurrent_calls_per_actor=_CALLS_PER_ACTOR,
            enable_true_multi_threading=True,
        )
        starts = ray.remote(_Counter).options(num_cpus=0).remote()
        try:
            # Ray restarts an actor that dies, and gives its tasks out again.
            results = ray.data.from_arrow_refs(list(map(ray.put, self._tasks(rows)))).map_batches(
                _Actor,
                fn_constructor_args=(self, started, starts),
                batch_size=None,
                compute=strategy,
                num_cpus=self.share.cpus,
                num_gpus=self.share.gpus,
            )
            with contextlib.closing(
                iter(results.iter_batches(batch_size=None, prefetch_batches=0))
            ) as batches:
                for reply in itertools.chain.from_iterable(
                    batch["reply"] for batch in self._watched(batches)
                ):
                    outcomes, failure = msgspec.msgpack.decode(reply, type=tuple[list[Outcome], str])
                    yield from outcomes
                    if failure:
                        raise StrataError(failure)
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise StrataError(f"the Ray job failed: {error}") from None

    def _watched(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Ray would wait for ever to restart an actor whose node is gone, and its rows with it."""
        patience_s = self.config.supervisor.patience_s

        def check(*_: object) -> None:
            if (places := self.share.places(_living_nodes())) < self.share.actors:
                room = f"room for {places} of the {self.share.actors} actors"
                raise StrataError(f"the Ray cluster lost a node, and now has {room}")

        signal.signal(signal.SIGALRM, check)
        while True:
            signal.setitimer(signal.ITIMER_REAL, patience_s, patience_s)
            try:
                batch = next(batches, None)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if batch is None:
                return
            yield batch

    def _tasks(self, rows: Iterable[Row]) -> Iterator[Any]:
        """One table for each. They wait in Ray's object store, which spills to disk."""
        import pyarrow

        slots = self.config.job.slots
        if slots == "auto":
            slots = _GPU_TASK_ROWS if self.share.gpus else _CPU_TASK_ROWS
        fair = math.ceil(self.rows_left / (self.share.actors * _CALLS_PER_ACTOR))
        remaining = iter(rows)
        while task := list(itertools.islice(remaining, min(max(_MIN_TASK_ROWS, slots), fair))):
            yield pyarrow.table({"rows": [msgspec.json.encode(task, enc_hook=str)]})


class _Counter:
    def __init__(self) -> None:
        self._count = itertools.count(1)

    def add(self) -> int:
        return next(self._count)


class _Actor:
    """Returns a failure as a value, so that it reaches the user in its own words and is not tried again."""

    def __init__(self, pool: _Pool, started: datetime, starts: Any) -> None:
        import ray

        self._started = started
        self._place = f"the actor on {ray.util.get_node_ip_address()}"
        self._failure = ""
        try:
            if (deaths := ray.get(starts.add.remote()) - pool.share.actors) > _RESTARTS * pool.share.actors:
                raise StrataError(f"actors have died {deaths} times; Ray's logs say why")
            self._engine = Engine(_within(pool.config, pool.share), batch_job=True)
            if hash_model(self._engine.model_file) != pool.model_hash:
                raise InputError(f"its {pool.config.model.source} differs from that of the job")
        except StrataError as error:
            self._failure = f"{self._place} cannot start: {error}"

    def __call__(self, batch: Batch) -> Batch:
        outcomes, failure = [], self._failure
        try:
            for task in () if failure else batch["rows"]:
                for outcome in answer_rows(
                    self._engine, msgspec.json.decode(task, type=list[Row]), self._started
                ):
                    outcomes.append(outcome)
        except StrataError as error:
            failure = f"{self._place} failed: {error}"
        return {"reply": np.array([msgspec.msgpack.encode((outcomes, failure))], dtype=object)}


def _within(config: Config, share: Share) -> Config:
    """Ray does not confine an actor to its CPUs, and it counts logical ones where an engine wants cores."""
    import ray

    if config.cpu.threads != "auto":
        return config
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    cores = min(share.cpus, int(machine.probe().usable_cores * share.cpus / node["Resources"]["CPU"]))
    others = 0 if config.device == [] else 1 + len(config.device or [None])  # the planner, and the devices
    return Config.load(config, {"cpu.threads": max(1, cores - others)})
