"""Says whether each model of a source can run here, from headers alone. `init` and `doctor` print it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from strata.model.sources import resolve as source
from strata.model.sources.variants import ModelVariant
from strata.pipeline import Config, InputError
from strata.pipeline.launch.estimate import cached_share, decode_speed
from strata.pipeline.launch.machine import Machine
from strata.pipeline.launch.resolve import preview
from strata.pipeline.launch.speeds import Speeds
from strata.shm.sizes import size
from strata.workers.memory_plan import MemoryPlan
from strata.workers.memory_plan.ram import disk_bytes
from strata.workers.specs import DeviceSpec

CHOOSE_ONE = "to choose one, put its type or file name after a colon"
_PARALLEL_HEADERS = 4  # each takes a dozen requests, and a repository may have 30 types


@dataclass(frozen=True)
class Verdict:
    can_run: bool
    text: str


def verdicts(
    config: Config, machine: Machine, device: DeviceSpec | None, speeds: Speeds | None = None
) -> Iterator[Verdict]:
    """Raises InputError if the source cannot be listed. With `speeds`, it compares every type."""
    assert config.model.source
    found = source.variants(config.model.source, every_type=speeds is not None)
    variants = sorted(found, key=lambda variant: variant.download_bytes)
    pool = ThreadPoolExecutor(_PARALLEL_HEADERS)
    try:
        for variant, header in [(variant, pool.submit(variant.header)) for variant in variants]:
            try:
                memory = preview(config, machine, device, header.result())
            except InputError as error:
                if error.code == "download_failed":
                    raise
                verb = "does not fit" if error.code == "out_of_memory" else "cannot run"
                yield Verdict(False, f"{variant.name} {verb}: {error}")
            else:
                yield Verdict(True, _describe(variant, memory, speeds))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _describe(variant: ModelVariant, memory: MemoryPlan, speeds: Speeds | None) -> str:
    run = memory.run
    facts = [f"up to {size(sum(memory.ram.values()) - run.offloaded_bytes)} of RAM"]
    if run.device and run.device.is_gpu:
        facts.append(f"{cached_share(memory):.0%} of the experts in VRAM")
    facts.append(f"a context of {run.context:,}")
    if variant.download_bytes:
        facts.append(f"{size(variant.download_bytes)} to download")
    if speeds:
        facts.insert(0, f"about {float(f'{decode_speed(memory, speeds):.2g}'):g} tokens/s")
    on_disk = disk_bytes(memory)
    verb = f"runs with {size(on_disk)} of its experts on disk" if on_disk else "fits"
    return f"{variant.name} {verb}: {', '.join(facts)}"
