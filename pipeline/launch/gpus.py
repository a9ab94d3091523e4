"""The GPUs of this machine, and what keeps one from being used."""

import importlib.metadata
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from strata.pipeline.launch import gpu_probe
from strata.pipeline.launch.machine import read_text
from strata.shm.errors import InputError
from strata.shm.wsl import is_wsl

OLDEST_CAPABILITY = 75
_CUDA_MAJORS = (12, 13)  # each has an extra of this package
_PROBE_TIMEOUT_S = 60
_RELOAD = "reload it with `sudo modprobe -r nvidia_uvm; sudo modprobe nvidia_uvm`, or reboot"
_REMEDIES = {
    34: "a stub libcuda.so.1 hides the driver's; remove the `stubs` folder from LD_LIBRARY_PATH",
    802: "the system is not ready; on a machine with NVSwitch, start nvidia-fabricmanager",
    803: "its library and its kernel module differ, as after an update; reboot",
    804: "a forward-compatibility libcuda does not support this card; remove the cuda-compat package",
    999: f"this is common after a suspend, or without the module nvidia_uvm; {_RELOAD}",
}


class DriverError(InputError):
    """The CUDA driver is installed, but does not work."""


class Gpu(Struct, frozen=True, kw_only=True):
    index: int
    name: str
    capability: int  # 75 for sm_75
    cuda_major: int  # the newest CUDA that the driver runs
    free_bytes: int
    total_bytes: int
    bandwidth: int = 0  # of its memory, in bytes a second, by its specification
    has_desktop: bool = False  # whether it drives a display, or Windows shares it
    peers: tuple[int, ...] = ()  # the GPUs whose memory it can reach
    bus_id: str = ""
    lanes: int | None = None  # of its PCIe link, if known


class Link(Struct, frozen=True):
    speed: float  # from RAM to the GPU, in bytes a second
    pinned_bytes: int
    pin_refused: bool  # if not, `pinned_bytes` is only as much as was tried


class _Answer(Struct):
    gpus: list[Gpu] = []
    link: Link | None = None
    status: int = 0
    error: str = ""


def find_gpus(root: Path = Path("/")) -> list[Gpu]:
    """Empty without a driver or a card. Reads /proc and /sys under `root`."""
    return [_with_slot(gpu, root) for gpu in _ask_driver().gpus]


def has_driver() -> bool:
    """A quick guess. Under WSL2 the driver is Windows', behind /dev/dxg."""
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg"))


def measure_link(index: int, most_pinned_bytes: int) -> Link:
    if (link := _ask_driver(index, max(most_pinned_bytes, 1)).link) is None:
        raise DriverError(f"the link to GPU {index} could not be measured; check nvidia-smi")
    return link


def problem_with(gpu: Gpu) -> str | None:
    """Why Strata cannot use it, with the remedy."""
    if gpu.capability < OLDEST_CAPABILITY:
        return f"the {gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST_CAPABILITY} or newer"
    if gpu.cuda_major < _CUDA_MAJORS[0]:
        return f"the driver runs CUDA {gpu.cuda_major}, and Strata needs {_CUDA_MAJORS[0]}: update the driver"
    extra = f"this package's cuda{min(gpu.cuda_major, _CUDA_MAJORS[-1])} extra"
    if find_spec("cupy") is None:
        return f"the {gpu.name} needs CuPy, which comes with {extra}"
    if (needed := cupy_cuda_major()) and needed > gpu.cuda_major:
        return (
            f"CuPy is built for CUDA {needed}, but the driver runs CUDA {gpu.cuda_major}: "
            f"update the driver, or uninstall cupy-cuda{needed}x and install {extra}"
        )
    return None


def cupy_cuda_major() -> int | None:
    """From the name of its wheel, since this process must not import CuPy."""
    wheels = {major: importlib.metadata.distributions(name=f"cupy-cuda{major}x") for major in _CUDA_MAJORS}
    return next((major for major, found in wheels.items() if list(found)), None)


def _with_slot(gpu: Gpu, root: Path) -> Gpu:
    slot = root / "sys/bus/pci/devices" / gpu.bus_id
    # Wayland starts no watchdog, but it needs the kernel's display driver, which lists the connectors.
    has_monitor = any(read_text(status) == "connected" for status in slot.glob("drm/card*/card*/status"))
    lanes = read_text(slot / "current_link_width")
    return msgspec.structs.replace(
        gpu,
        has_desktop=gpu.has_desktop or has_monitor or is_wsl(root),
        lanes=int(lanes) or None if lanes.isdigit() else None,
    )


def _ask_driver(*arguments: int) -> _Answer:
    command = [sys.executable, "-I", "-S", gpu_probe.__file__, *map(str, arguments)]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_TIMEOUT_S).stdout
    except subprocess.SubprocessError as error:
        what = "does not answer" if isinstance(error, subprocess.TimeoutExpired) else "crashed"
        raise DriverError(
            f"the CUDA driver {what}: check nvidia-smi, and reboot if that fails too"
        ) from error
    answer = msgspec.json.decode(output, type=_Answer)
    if answer.status:
        remedy = _REMEDIES.get(answer.status, "check nvidia-smi, and reboot if that fails too")
        raise DriverError(f"the CUDA driver fails with {answer.error} ({answer.status}): {remedy}")
    return answer
