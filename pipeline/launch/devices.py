"""Gives each [[device]] its GPU, or with none listed, each GPU its role."""

from msgspec.structs import replace

from strata.kernels.abi import MAX_HELPERS
from strata.pipeline import display
from strata.pipeline.config import Config, Device
from strata.pipeline.launch.gpus import (
    OLDEST_CAPABILITY,
    DriverError,
    Gpu,
    find_gpus,
    has_driver,
    problem_with,
)
from strata.shm.errors import InputError
from strata.workers.backends import BackendName
from strata.workers.memory_plan import vram
from strata.workers.specs import CPU_EXPERTS, PLANNER, PRIMARY, ROUTER, DeviceSpec

# A second GPU with less than this is used only if the config lists it.
_LEAST_USEFUL_BYTES = 2 << 30  # beyond its reserve
_LEAST_USEFUL_LANES = 8  # every layer waits for a helper's rows to cross its link
_CPU_ALONE = "to use the CPU alone, --set device=[]"


def choose_device(config: Config) -> DeviceSpec | None:
    """The primary, with any other devices under it. None means the CPU alone."""
    listed = config.device
    try:
        gpus = find_gpus() if listed is None or any(device.is_gpu for device in listed) else []
    except DriverError as error:
        if listed:
            raise DriverError(f"{error}; {_CPU_ALONE}") from None
        display.say(f"{error}; using the CPU alone")
        return None
    return specify_devices(propose_devices(gpus) if listed is None else listed, gpus)


def expected_workers(config: Config) -> dict[str, BackendName | None]:
    """Some workers that the run will probably have, with their back ends. It does not ask the driver."""
    if config.device is None:
        backend: BackendName | None = "cuda" if has_driver() else None
    else:
        backend = next((device.backend for device in config.device if device.role == "primary"), None)
    if backend is None:
        return {ROUTER: None, PRIMARY: "cpu"}
    return {PRIMARY: backend, CPU_EXPERTS: "cpu", PLANNER: None, ROUTER: None}


def propose_devices(gpus: list[Gpu]) -> list[Device]:
    """The GPU with the most free memory is the primary. The others hold experts, as peers where they can."""
    if not gpus:
        return []
    first, *others = sorted(gpus, key=_merit, reverse=True)
    if problem := problem_with(first):
        display.say(f"{problem}; using the CPU alone")
        return []
    return [Device(index=first.index)] + [
        Device(role="peer" if first.index in gpu.peers else "helper", index=gpu.index)
        for gpu in list(filter(_is_useful, others))[:MAX_HELPERS]
    ]


def specify_devices(devices: list[Device], gpus: list[Gpu]) -> DeviceSpec | None:
    """The primary, with the others under it."""
    cards = _assign_gpus(devices, gpus)
    leaders: list[DeviceSpec] = []
    for number, device in enumerate(devices):
        spec = _specify(device, number, card := cards.get(number))
        if device.role in ("primary", "stage"):
            leaders.append(spec)
            continue
        leader = leaders[-1]
        if device.role == "peer" and card and leader.is_gpu and leader.index not in (card.index, *card.peers):
            display.say(
                f"GPU {card.index} has no working peer access to GPU {leader.index}, "
                f"so {spec.name} works as a helper: its rows pass through RAM"
            )
            spec = replace(spec, role="helper")
        leaders[-1] = replace(leader, helpers=(*leader.helpers, spec))
    stages = tuple(each for each in leaders if each.role == "stage")
    return next((replace(each, stages=stages) for each in leaders if each.role == "primary"), None)


def _specify(device: Device, number: int, gpu: Gpu | None) -> DeviceSpec:
    cache_bytes, cache_fraction = device.cache_size()
    spec = DeviceSpec(
        backend=device.backend,
        role=device.role,
        name=PRIMARY if device.role == "primary" else f"{device.role}{number}",
        layers=None if device.layers == "auto" else device.layers,
        cache_bytes=cache_bytes,
        cache_fraction=cache_fraction,
    )
    if gpu is None:
        return replace(spec, threads=device.threads)
    reserve, share = device.reserve_size()
    if reserve is None:
        reserve = vram.default_reserve(gpu.has_desktop) if share is None else int(share * gpu.total_bytes)
    return replace(
        spec,
        index=gpu.index,
        free_bytes=gpu.free_bytes,
        total_bytes=gpu.total_bytes,
        bandwidth=gpu.bandwidth,
        reserve_bytes=reserve,
    )


def _assign_gpus(devices: list[Device], gpus: list[Gpu]) -> dict[int, Gpu]:
    """By the devices' numbers. Those that name no GPU take the best of those that are left."""
    is_split = any(device.role == "stage" for device in devices)
    # The order of stages decides the bits, so it must not follow free memory, which varies between runs.
    ranked = sorted(gpus, key=_size if is_split else _merit, reverse=True)
    numbers = [number for number, device in enumerate(devices) if device.is_gpu]
    cards: dict[int, Gpu] = {}
    for number in sorted(numbers, key=lambda number: devices[number].index == "auto"):
        try:
            cards[number] = _choose_gpu(number, devices[number], ranked, list(cards.values()))
        except InputError as error:
            raise InputError(f"{error}; {_CPU_ALONE}") from None
    for number, gpu in cards.items():
        if list(cards.values()).count(gpu) > 1 and devices[number].expert_cache == "auto":
            raise InputError(
                f"device.{number} shares GPU {gpu.index} with another, so its expert_cache needs a size"
            )
    return cards


def _choose_gpu(number: int, device: Device, ranked: list[Gpu], taken: list[Gpu]) -> Gpu:
    if not ranked:
        raise InputError(f'device.{number} has backend = "{device.backend}", but its driver finds no GPU')
    if device.index == "auto":
        allowed = [gpu for gpu in ranked if gpu not in taken]
        if not allowed:
            raise InputError(
                f"no GPU is left for device.{number}, as there are {len(ranked)}; "
                "to share one, give both devices its index"
            )
    else:
        allowed = [gpu for gpu in ranked if gpu.index == device.index]
        if not allowed:
            raise InputError(
                f"device.{number}.index is {device.index}, but the GPUs are 0 to {len(ranked) - 1}"
            )
    if problem := problem_with(allowed[0]):
        raise InputError(problem)
    return allowed[0]


def _is_useful(gpu: Gpu) -> bool:
    spare = gpu.free_bytes - vram.default_reserve(gpu.has_desktop)
    is_narrow = gpu.lanes is not None and gpu.lanes < _LEAST_USEFUL_LANES
    return not problem_with(gpu) and spare >= _LEAST_USEFUL_BYTES and not is_narrow


def _merit(gpu: Gpu) -> tuple[bool, int]:
    return gpu.capability >= OLDEST_CAPABILITY, gpu.free_bytes


def _size(gpu: Gpu) -> tuple[bool, int]:
    return gpu.capability >= OLDEST_CAPABILITY, gpu.total_bytes
