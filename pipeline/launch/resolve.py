"""From a config and a machine to the plain values that workers get. It refuses what cannot run."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from strata.kernels.graph.program import Pass
from strata.model.gguf.mtp import mentions_drafter
from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import display
from strata.pipeline.config import Config
from strata.pipeline.launch.devices import choose_device
from strata.pipeline.launch.machine import Machine
from strata.shm import wsl
from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.workers.memory_plan import MemoryPlan, plan_memory
from strata.workers.memory_plan.fitting import AGENT_CONTEXT, Automatic, check_fit
from strata.workers.memory_plan.kv_pool import LEAST_RESERVED_PAGES
from strata.workers.memory_plan.ram import Asked, disk_bytes, fit_in_ram
from strata.workers.planner.history import history_folder
from strata.workers.specs import DeviceSpec, RunSpec

# Ceilings of the automatic sizes. `fit` lowers them to what the memory allows.
_AUTO_SLOTS = 16
_AUTO_CHUNK_GPU, _AUTO_CHUNK_CPU = 4096, 512


def resolve(
    config: Config,
    machine: Machine,
    progress: display.ShowProgress,
    on_open: Callable[[GgufFile], None],
    batch_job: bool = False,
) -> MemoryPlan:
    """Fetches the model, after every check that can do without it, and opens it for the whole run."""
    if config.model.source is None:
        raise InputError("no model is named: give one, as in `strata run MODEL`, or set model.source")
    profile = config.planner.profile
    if profile and (Path(profile).is_dir() or not os.access(Path(profile).parent, os.W_OK)):
        raise InputError(f"planner.profile: cannot write a file at {profile}")
    with ThreadPoolExecutor(1) as pool:  # a GPU's driver is slow to answer, so the model is opened meanwhile
        device = pool.submit(choose_device, config)
        path = source.resolve(
            config.model.source, progress, lambda header: preview(config, machine, device.result(), header)
        )
        if config.model.mtp:  # it may have to be fetched
            device.result()
        mtp_path = _resolve_mtp(config, path, progress)
        on_open(file := GgufFile(path, mtp_path))
    memory = _plan_run(config, machine, device.result(), file, mtp_path, batch_job)
    _announce(config, machine, memory, _context_ceiling(config, file))
    return memory


def preview(config: Config, machine: Machine, device: DeviceSpec | None, header: GgufFile) -> MemoryPlan:
    """The plan for a model that may not be here yet, without the MTP layer of `model.mtp`."""
    if config.model.mtp and config.speculation.drafter == "mtp":
        config = Config.load(config, {"speculation.drafter": "auto"})
    return _plan_run(config, machine, device, header, None)


def _plan_run(
    config: Config,
    machine: Machine,
    device: DeviceSpec | None,
    file: GgufFile,
    mtp_path: str | None,
    batch_job: bool = False,
) -> MemoryPlan:
    """Gives every "auto" its value, or refuses the run. It reads only the model's header."""
    threads, spin = choose_threads(config, device, machine)
    context = _context_ceiling(config, file)
    auto_chunk = _AUTO_CHUNK_GPU if device and device.is_gpu else _AUTO_CHUNK_CPU
    chunk = auto_chunk if config.prefill.chunk == "auto" else config.prefill.chunk
    run = RunSpec(
        model_path=str(file.paths[0]),
        mtp_path=mtp_path,
        descriptors=file.descriptors(),
        context=context,
        chunk=chunk if batch_job else min(chunk, context),  # a job's batches hold many prompts
        adaptive_chunk=config.prefill.chunk == "auto",
        slots=_AUTO_SLOTS if config.job.slots == "auto" else config.job.slots,
        threads=threads,
        spin=spin,
        batch_job=batch_job,
        reserved_pages=LEAST_RESERVED_PAGES if config.model.kv_resident == "all" else None,
        int8_kv=config.model.kv == "int8",
        kv_resident=0 if config.model.kv_resident == "all" else config.model.kv_resident,
        isa=config.cpu.isa,
        device=device,
        pcie_share=None if config.planner.pcie_share == "auto" else config.planner.pcie_share,
        route_prior=config.planner.route_prior if device else 0.0,
        profile=config.planner.profile,
        history=str(history_folder(file)) if config.planner.remember else None,
        pinned_bytes=Asked(*config.memory.pinned_size()).of(machine.available_bytes),
        speculation_rows=1 if config.speculation.drafter == "none" else config.speculation.window,
        drafter="suffix" if config.speculation.drafter == "none" else config.speculation.drafter,
        min_p=config.speculation.min_p,
        patience_s=config.supervisor.patience_s,
    )
    auto = Automatic(config.model.context == "auto", config.job.slots == "auto", roles=config.device is None)
    experts, prefix_cache = Asked(*config.memory.experts_size()), Asked(*config.prefill.parked_size())
    memory = fit_in_ram(plan_memory(run, file), machine.available_bytes, auto, experts, prefix_cache)
    check_fit(memory, machine.available_bytes, f". {wsl.RAM_ADVICE}" if machine.wsl else "")
    threads, spin = choose_threads(config, memory.run.device, machine)  # `fit` may have dropped helpers
    guests = count_guests(memory.run.device, machine, threads) if spin and config.cpu.threads == "auto" else 0
    return memory.with_run(replace(memory.run, threads=threads, spin=spin, guests=guests))


def choose_threads(config: Config, device: DeviceSpec | None, machine: Machine) -> tuple[int, bool]:
    """The CPU worker's threads, and whether waiting threads may spin."""
    others = 0 if device is None else 1 + sum(each.threads for each in device.team)  # and the planner
    # Threads that only poll take little from a core, so they can run on SMT siblings of those that compute.
    polling = 0 if device is None else 1 + sum(each.is_gpu for each in device.team)
    free = min(machine.usable_cores - (others - polling), machine.running_threads - others)
    threads = max(1, free) if config.cpu.threads == "auto" else config.cpu.threads
    return threads, threads + others <= machine.running_threads


def count_guests(device: DeviceSpec | None, machine: Machine, threads: int) -> int:
    """The planner and a GPU's worker compute misses too, if they have whole cores to poll on."""
    if device is None or device.stages:  # another stage's plan would have to wait for the planner
        return 0
    spare = machine.usable_cores - threads - sum(each.threads for each in device.team if not each.is_gpu)
    return max(0, min(spare, 1 + device.is_gpu))


def _announce(config: Config, machine: Machine, memory: MemoryPlan, context_ceiling: int) -> None:
    """Tells of choices that a user would not expect."""
    run, total = memory.run, memory.program.experts.total_bytes
    if run.expert_ram_bytes is not None:
        rest = (
            f"about {size(on_disk)} stay on disk"
            if (on_disk := disk_bytes(memory))
            else "VRAM holds the rest"
        )
        advice = f". {wsl.RAM_ADVICE}" if machine.wsl and on_disk and config.memory.experts == "auto" else ""
        display.say(f"RAM holds {size(run.expert_ram_bytes)} of {size(total)} of experts, and {rest}{advice}")
    if run.context < min(context_ceiling, AGENT_CONTEXT):
        display.say(
            f"the memory allows a context of only {run.context:,} tokens; "
            'model.kv = "int8" or a smaller quantization makes room for more'
        )
    if config.device is None and len(run.stages) > 1:
        display.say("the trunk does not fit on one GPU, so the layers are split over all of them")
    file, is_unused = (
        memory.weights.file,
        memory.program.limits.mtp and Pass.DRAFT not in memory.program.passes,
    )
    if is_unused and mentions_drafter(file.metadata, file.tensors):
        display.say(
            "the model's own drafter is of a kind that is not supported, so drafts come from the text"
        )
    if run.route_prior:
        display.say("planner.route_prior is on: answers now depend on what the expert cache holds")


def _resolve_mtp(config: Config, model_path: Path, progress: display.ShowProgress) -> str | None:
    speculation = config.speculation
    if config.model.mtp is None or speculation.drafter in ("none", "suffix") or speculation.window == 1:
        return None
    try:
        return str(source.resolve_mtp(config.model.mtp, model_path, progress))
    except InputError as error:
        raise InputError(f"model.mtp: {error}", error.code) from None


def _context_ceiling(config: Config, file: GgufFile) -> int:
    asked = config.model.context
    trained = file.metadata.get(f"{file.architecture}.context_length")
    if not isinstance(trained, int) or trained < 2:
        return AGENT_CONTEXT if asked == "auto" else asked
    if asked != "auto" and asked > trained:
        raise InputError(f"model.context is {asked}, but the model was trained for {trained} tokens at most")
    return trained if asked == "auto" else asked
