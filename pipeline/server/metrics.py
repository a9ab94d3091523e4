"""What /metrics shows to Prometheus."""

from collections.abc import Iterator, Mapping

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from strata.pipeline.engine import Engine
from strata.pipeline.results import Result
from strata.shm.errors import StrataError
from strata.workers.messages import Statistics

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        self.requests = Counter(
            "strata_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self.open_requests = Gauge(
            "strata_open_requests", "Requests that the server holds.", registry=registry
        )
        self._tokens = Counter("strata_tokens", "Tokens of finished answers.", ["kind"], registry=registry)
        self._first_token, self._last_token = (
            Histogram(
                f"strata_{which}_token_seconds",
                f"From a request's arrival to its {which} token.",
                buckets=_SECONDS,
                registry=registry,
            )
            for which in ("first", "last")
        )

    def add(self, results: list[Result]) -> None:
        for result in results:
            for kind in ("prompt", "cached", "completion"):
                self._tokens.labels(kind).inc(getattr(result.usage, f"{kind}_tokens"))
            self._first_token.observe(result.first_token_s)
            self._last_token.observe(result.last_token_s)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        """Waits for the end of the engine's step."""
        try:
            totals = self._engine.statistics()
        except StrataError:
            totals = None
        yield GaugeMetricFamily("strata_healthy", "Whether every worker is alive.", int(totals is not None))
        if totals is None:
            return
        yield GaugeMetricFamily("strata_running_requests", "Requests that hold a slot.", totals.running)
        yield GaugeMetricFamily("strata_waiting_requests", "Requests that wait for a slot.", totals.waiting)
        yield GaugeMetricFamily("strata_used_pages", "KV pages of the running requests.", totals.used_pages)
        lookups = msgspec.structs.asdict(totals.prompt.lookups + totals.decode.lookups)
        yield _counters("strata_expert_lookups", "By the tier that computed them.", "tier", lookups)
        yield from _disk_metrics(totals)
        drafts = {
            "accepted": totals.drafts.accepted,
            "rejected": totals.drafts.offered - totals.drafts.accepted,
        }
        yield _counters("strata_drafts", "Tokens that speculation tried.", "outcome", drafts)


def _disk_metrics(totals: Statistics) -> Iterator[Metric]:
    phases = {"prompt": totals.prompt.disk, "decode": totals.decode.disk}
    lookups = {name: disk.lookups for name, disk in phases.items()}
    yield _counters("strata_disk_lookups", "Lookups whose expert was read from disk.", "phase", lookups)
    waits = {name: disk.wait_s for name, disk in phases.items()}
    yield _counters("strata_disk_wait_seconds", "Time in which a layer waited for the disk.", "phase", waits)
    if ram := totals.ram:
        read = {name: disk.bytes for name, disk in phases.items()} | {"background": ram.loaded_bytes}
        yield _counters("strata_disk_read_bytes", "Of experts.", "phase", read)
        yield GaugeMetricFamily("strata_expert_ram_bytes", "RAM that holds experts.", ram.bytes)
        yield GaugeMetricFamily("strata_expert_pinned_bytes", "The pinned part of it.", ram.pinned_bytes)


def _counters(name: str, meaning: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
