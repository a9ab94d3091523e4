"""Gives each [[device]] its GPU, or with none listed, each GPU its role."""

from importlib.util import find_spec

from msgspec.structs import replace

from strata.kernels.abi import MAX_HELPERS
from strata.pipeline import display
from strata.pipeline.config import Device
from strata.pipeline.launch.machine import Gpu
from strata.shm.errors import InputError
from strata.workers.specs import PRIMARY, DeviceSpec

_OLDEST_GPU = 75
_LEAST_USEFUL_BYTES = 2 << 30  # a GPU with less free is left to whatever fills it


def propose_devices(gpus: list[Gpu]) -> list[Device]:
    """The GPU with the most free memory is the primary. The others hold experts, as peers where they can."""
    if not gpus:
        return []
    first, *others = sorted(gpus, key=_merit, reverse=True)
    if problem := _problem(first):
        display.say(f"{problem}; using the CPU alone")
        return []
    useful = [gpu for gpu in others if not _problem(gpu) and gpu.free_bytes >= _LEAST_USEFUL_BYTES]
    return [Device(index=first.index)] + [
        Device(role="peer" if first.index in gpu.peers else "helper", index=gpu.index)
        for gpu in useful[:MAX_HELPERS]
    ]


def specify_devices(devices: list[Device], gpus: list[Gpu]) -> DeviceSpec | None:
    """The primary, with the others under it."""
    cards = _assign_gpus(devices, gpus)
    if len({gpu.name for number, gpu in cards.items() if devices[number].role in ("primary", "stage")}) > 1:
        display.say("the stages' GPUs differ, so answers may depend on the split; `layers` fixes it")
    leaders: list[DeviceSpec] = []
    for number, device in enumerate(devices):
        cache_bytes, cache_fraction = device.cache_size()
        spec = DeviceSpec(
            backend=device.backend,
            role=device.role,
            name=PRIMARY if device.role == "primary" else f"{device.role}{number}",
            layers=None if device.layers == "auto" else device.layers,
            cache_bytes=cache_bytes,
            cache_fraction=cache_fraction,
        )
        gpu = cards.get(number)
        spec = (
            replace(spec, index=gpu.index, free_bytes=gpu.free_bytes)
            if gpu
            else replace(spec, threads=device.threads)
        )
        if device.role in ("primary", "stage"):
            leaders.append(spec)
        else:
            leaders[-1] = replace(leaders[-1], helpers=(*leaders[-1].helpers, spec))
    stages = tuple(each for each in leaders if each.role == "stage")
    return next((replace(each, stages=stages) for each in leaders if each.role == "primary"), None)


def _assign_gpus(devices: list[Device], gpus: list[Gpu]) -> dict[int, Gpu]:
    """By the devices' numbers. Those that name no GPU take the best of those that are left."""
    numbers = [number for number, device in enumerate(devices) if device.backend == "cuda"]
    cards: dict[int, Gpu] = {}
    for number in sorted(numbers, key=lambda number: devices[number].index == "auto"):
        try:
            cards[number] = _choose_gpu(number, devices[number], gpus, list(cards.values()))
        except InputError as error:
            raise InputError(f"{error}; to use the CPU alone, --set device=[]") from None
    for number, gpu in cards.items():
        if list(cards.values()).count(gpu) > 1 and devices[number].expert_cache == "auto":
            raise InputError(
                f"device.{number} shares GPU {gpu.index} with another, so its expert_cache needs a size"
            )
    return cards


def _choose_gpu(number: int, device: Device, gpus: list[Gpu], taken: list[Gpu]) -> Gpu:
    if not gpus:
        raise InputError(f'device.{number} has backend = "cuda", but the CUDA driver finds no GPU')
    if device.index == "auto":
        allowed = [gpu for gpu in gpus if gpu not in taken]
        if not allowed:
            raise InputError(
                f"no GPU is left for device.{number}, as there are {len(gpus)}; "
                "to share one, give both devices its index"
            )
    else:
        allowed = [gpu for gpu in gpus if gpu.index == device.index]
        if not allowed:
            raise InputError(
                f"device.{number}.index is {device.index}, but the GPUs are 0 to {len(gpus) - 1}"
            )
    gpu = max(allowed, key=_merit)
    if problem := _problem(gpu):
        raise InputError(problem)
    return gpu


def _merit(gpu: Gpu) -> tuple[bool, int]:
    return gpu.capability >= _OLDEST_GPU, gpu.free_bytes


def _problem(gpu: Gpu) -> str | None:
    if gpu.capability < _OLDEST_GPU:
        return f"the {gpu.name} is sm_{gpu.capability}, and the kernels need sm_{_OLDEST_GPU} or newer"
    if find_spec("cupy") is None:
        extra = "cuda13" if gpu.cuda_major >= 13 else "cuda12"
        return f"the {gpu.name} needs CuPy, which comes with this package's {extra} extra"
    return None
