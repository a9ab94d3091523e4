"""`strata doctor`: checks the machine, gives each problem its remedy, and judges a model's files."""

import subprocess
import sys
from pathlib import Path

import typer
from huggingface_hub import constants

from strata.kernels import native
from strata.pipeline import Config, InputError
from strata.pipeline.launch import gpus, machine, speeds
from strata.pipeline.launch.devices import choose_device
from strata.pipeline.launch.machine import Machine
from strata.shm import wsl
from strata.shm.sizes import size
from strata.tools.options import ConfigOption, ModelArgument, SetOption, load_config
from strata.tools.verdicts import CHOOSE_ONE, verdicts

_SLOW_LINK, _SLOW_DISK = 10e9, 1e9  # bytes a second; PCIe 3 x16 and any NVMe drive are faster
_PINNED_SHARE = 0.6  # of the available RAM is tried
_CUPY_TEST = (
    "from cupy.cuda import nvrtc, runtime; runtime.getDeviceCount(); print(*nvrtc.getVersion(), sep='.')"
)
_CUPY_TIMEOUT_S = 60


class Findings:
    """Prints a line for each check. A problem keeps Strata from working as it should; a note slows it."""

    def __init__(self) -> None:
        self.problems = 0

    def ok(self, subject: str, text: str) -> None:
        self._print("ok", "green", subject, text)

    def note(self, subject: str, text: str) -> None:
        self._print("note", "yellow", subject, text)

    def problem(self, subject: str, text: str) -> None:
        self.problems += 1
        self._print("problem", "red", subject, text)

    def ok_unless(self, subject: str, text: str, advice: str | None) -> None:
        if advice:
            self.note(subject, f"{text}; {advice}")
        else:
            self.ok(subject, text)

    def _print(self, status: str, color: str, subject: str, text: str) -> None:
        typer.echo(f"{typer.style(f'{status:<8}', fg=color)}{subject:<8}{text}")


def doctor(model: ModelArgument = None, config: ConfigOption = None, overrides: SetOption = None) -> None:
    """Check the driver, CuPy, pinned RAM, and the speeds of the link, RAM and disk.

    With a model, also say which of its files fit and about how fast they will run. No weights are downloaded.
    """
    loaded, found, findings = load_config(model, config, overrides), machine.probe(), Findings()
    ram, is_saturated = _check_cpu_and_ram(found, findings)
    links = _check_gpus(found, findings)
    disk = _check_disk(loaded, findings)
    if loaded.model.source:
        try:
            device = choose_device(loaded) if links or loaded.device else None
            link = links.get(device.index, 0.0) if device else 0.0
            judged = verdicts(
                loaded, found, device, speeds.Speeds(ram, is_saturated, found.usable_cores, link, disk)
            )
            can_run = []
            for verdict in judged:
                (findings.ok if verdict.can_run else findings.note)("Model", verdict.text)
                can_run.append(verdict.can_run)
            if not any(can_run):
                findings.problem("Model", f"nothing in {loaded.model.source} can run here")
            elif len(can_run) > 1:
                findings.note("Model", CHOOSE_ONE)
        except InputError as error:
            findings.problem("Model", str(error))
    raise typer.Exit(1 if findings.problems else 0)


def _check_cpu_and_ram(found: Machine, findings: Findings) -> tuple[float, bool]:
    isa = native.choose_isa("auto")
    advice = "without AVX2, experts on the CPU are slow: prefer a model that fits in VRAM"
    text = f"{found.cpu}: {found.usable_cores} usable cores, {isa} kernels"
    findings.ok_unless("CPU", text, advice if isa == "portable" else None)
    speed, is_saturated = speeds.measure_ram(found.usable_cores, found.available_bytes)
    text = f"{size(found.available_bytes)} available, read at {_rate(speed)}"
    findings.ok_unless("RAM", text, wsl.RAM_ADVICE if found.wsl else None)
    return speed, is_saturated


def _check_gpus(found: Machine, findings: Findings) -> dict[int, float]:
    """The link's speed for each GPU that can be used."""
    try:
        cards = gpus.find_gpus()
    except gpus.DriverError as error:
        findings.problem("Driver", str(error))
        return {}
    if not cards:
        where = "in Windows, not inside WSL2" if found.wsl else "(in Docker, pass --gpus all)"
        findings.note(
            "Driver", f"no NVIDIA GPU, so the CPU works alone; if there is one, install its driver {where}"
        )
        return {}
    findings.ok("Driver", f"runs CUDA {cards[0].cuda_major}")
    links: dict[int, float] = {}
    for card in cards:
        subject = f"GPU {card.index}"
        if problem := gpus.problem_with(card):
            findings.problem(subject, problem)
            continue
        text = f"{card.name}, sm_{card.capability}, {size(card.free_bytes)} of {size(card.total_bytes)} free"
        is_busy = 2 * card.free_bytes < card.total_bytes
        advice = (
            "close the programs that `nvidia-smi` lists, as VRAM is what holds experts" if is_busy else None
        )
        findings.ok_unless(subject, text + (", shared with a desktop" if card.has_desktop else ""), advice)
        try:
            links[card.index] = _check_link(card, found, findings, with_pinning=not links)
        except gpus.DriverError as error:
            findings.problem("Link", str(error))
    if links:
        _check_cupy(findings)
    return links


def _check_link(card: gpus.Gpu, found: Machine, findings: Findings, with_pinning: bool) -> float:
    link = gpus.measure_link(card.index, int(_PINNED_SHARE * found.available_bytes) if with_pinning else 0)
    lanes = f" over {card.lanes} lanes" if card.lanes else ""
    advice = "long prompts wait for it: use an x16 slot, and check its PCIe generation in the BIOS"
    text = f"RAM to GPU {card.index} at {_rate(link.speed)}{lanes}"
    findings.ok_unless("Link", text, advice if link.speed < _SLOW_LINK else None)
    if link.pin_refused:
        remedy = f"the quota grows with WSL2's RAM. {wsl.RAM_ADVICE}" if found.wsl else "free some RAM"
        text = (
            f"only {size(link.pinned_bytes)} of RAM can be pinned, and other experts reach the GPU slowly; "
        )
        (findings.note if link.pinned_bytes else findings.problem)("Pinning", text + remedy)
    elif with_pinning:
        findings.ok("Pinning", f"at least {size(link.pinned_bytes)} of RAM can be pinned")
    return link.speed


def _check_cupy(findings: Findings) -> None:
    command = [sys.executable, "-P", "-c", _CUPY_TEST]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_CUPY_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        findings.problem("CuPy", "it hangs as it starts; check nvidia-smi, and reboot if that hangs too")
        return
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        findings.problem(
            "CuPy", f"{reason}; reinstall this package with just one of its extras cuda12 and cuda13"
        )
    else:
        findings.ok("CuPy", f"works, with NVRTC {done.stdout.strip()}")


def _check_disk(config: Config, findings: Findings) -> float | None:
    source = Path(config.model.source or "")
    place = source if source.is_absolute() else Path(constants.HF_HUB_CACHE).absolute()
    try:
        speed, is_direct = speeds.measure_disk(place)
    except OSError as error:
        findings.note("Disk", f"{place} cannot be measured: {error.strerror}")
        return None
    advice = None
    if speed < _SLOW_DISK or not is_direct:
        where = (
            "inside WSL2, not under /mnt"
            if str(place).startswith("/mnt/") and wsl.is_wsl()
            else "on an NVMe drive"
        )
        advice = (
            f"models load faster, and run faster when RAM is short, {where} (HF_HOME moves the downloads)"
        )
    findings.ok_unless(
        "Disk", f"{place} reads at {_rate(speed)}{'' if is_direct else ', with no direct reads'}", advice
    )
    return speed


def _rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.1f} GB/s"
