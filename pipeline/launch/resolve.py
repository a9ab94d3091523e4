"""From a config and a machine to the plain values that workers get. It refuses what cannot run."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.sources import resolve as source
from strata.pipeline import display
from strata.pipeline.config import Config
from strata.pipeline.launch.devices import propose_devices, specify_devices
from strata.pipeline.launch.fitting import fit
from strata.pipeline.launch.machine import Machine, find_gpus
from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.workers.specs import DeviceSpec, RunSpec

_AUTO_CONTEXT = 8192
_AUTO_SLOTS = 16
_AUTO_PARKED = 8 << 30
_AUTO_CHUNK_CUDA, _AUTO_CHUNK_CPU = 4096, 512


def resolve(
    config: Config, machine: Machine, progress: display.ShowProgress
) -> tuple[RunSpec, dict[str, int]]:
    """The run and its segments' sizes. Fetches the model, after every check that can do without it."""
    if config.model.source is None:
        raise InputError("no model is named: set model.source, or write a config with `strata init`")
    device = choose_device(config)
    profile = config.planner.profile
    if profile and (Path(profile).is_dir() or not os.access(Path(profile).parent, os.W_OK)):
        raise InputError(f"planner.profile: cannot write a file at {profile}")
    model_path = source.resolve(
        config.model.source, progress, lambda estimate: check_ram({"weights": estimate}, machine)
    )
    context = _choose_context(config, model_path)
    auto_chunk = _AUTO_CHUNK_CUDA if device and device.backend == "cuda" else _AUTO_CHUNK_CPU
    threads, spin = choose_threads(config, device, machine)
    run = RunSpec(
        model_path=str(model_path),
        mtp_path=_resolve_mtp(config, model_path, progress),
        context=context,
        chunk=min(context, auto_chunk if config.prefill.chunk == "auto" else config.prefill.chunk),
        adaptive_chunk=config.prefill.chunk == "auto",
        slots=_AUTO_SLOTS if config.job.slots == "auto" else config.job.slots,
        threads=threads,
        spin=spin,
        int8_kv=config.model.kv == "int8",
        kv_resident=0 if config.model.kv_resident == "all" else config.model.kv_resident,
        isa=config.cpu.isa,
        device=device,
        pcie_share=None if config.planner.pcie_share == "auto" else config.planner.pcie_share,
        route_prior=config.planner.route_prior if device else 0.0,
        profile=profile,
        speculation_rows=1 if config.speculation.drafter == "none" else config.speculation.window,
        drafter="suffix" if config.speculation.drafter == "none" else config.speculation.drafter,
        min_p=config.speculation.min_p,
        patience_s=config.supervisor.patience_s,
    )
    memory = fit(run, machine.available_bytes, config.job.slots == "auto", config.device is None)
    threads, spin = choose_threads(config, memory.run.device, machine)
    if run.route_prior:
        display.say("planner.route_prior is on: answers now depend on what the expert cache holds")
    offloaded_bytes, parked_share = config.prefill.parked_size()
    if offloaded_bytes is None:
        spare = max(0, machine.available_bytes - sum(memory.ram.values()))
        offloaded_bytes = min(spare // 4, _AUTO_PARKED) if parked_share is None else int(parked_share * spare)
    check_ram(memory.ram | ({"prefix cache": offloaded_bytes} if offloaded_bytes else {}), machine)
    return msgspec.structs.replace(
        memory.run, threads=threads, spin=spin, offloaded_bytes=offloaded_bytes
    ), memory.segments


def choose_threads(config: Config, device: DeviceSpec | None, machine: Machine) -> tuple[int, bool]:
    """The CPU worker's threads, and whether waiting threads may spin."""
    others = 0 if device is None else 1 + sum(each.threads for each in device.team)  # and the planner
    threads = max(1, machine.usable_cores - others) if config.cpu.threads == "auto" else config.cpu.threads
    return threads, threads + others <= machine.running_threads


def choose_device(config: Config) -> DeviceSpec | None:
    """The primary, with any other devices under it."""
    listed = config.device
    gpus = find_gpus() if listed is None or any(device.backend == "cuda" for device in listed) else []
    return specify_devices(propose_devices(gpus) if listed is None else listed, gpus)


def check_ram(needs: Mapping[str, int], machine: Machine) -> None:
    total = sum(needs.values())
    if total > machine.available_bytes:
        items = ", ".join(f"{item} {size(count)}" for item, count in needs.items())
        raise InputError(
            f"the run needs {size(total)} of RAM ({items}), but "
            f"{size(machine.available_bytes)} is available; "
            "use a smaller quantization, model.context or job.slots",
            "out_of_memory",
        )


def _resolve_mtp(config: Config, model_path: Path, progress: display.ShowProgress) -> str | None:
    speculation = config.speculation
    if config.model.mtp is None or speculation.drafter in ("none", "suffix") or speculation.window == 1:
        return None
    try:
        return str(source.resolve_mtp(config.model.mtp, model_path, progress))
    except InputError as error:
        raise InputError(f"model.mtp: {error}", error.code) from None


def _choose_context(config: Config, model_path: Path) -> int:
    file, asked = GgufFile(model_path), config.model.context
    trained = file.metadata.get(f"{file.architecture}.context_length")
    if not isinstance(trained, int) or trained < 2:
        return _AUTO_CONTEXT if asked == "auto" else asked
    if asked != "auto" and asked > trained:
        raise InputError(f"model.context is {asked}, but the model was trained for {trained} tokens at most")
    return min(trained, _AUTO_CONTEXT) if asked == "auto" else asked
