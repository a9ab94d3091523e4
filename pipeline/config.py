"""strata.toml: its keys, its overrides, and the values that are refused."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from strata.kernels.abi import MAX_HELPERS
from strata.pipeline.checking import convert
from strata.shm.errors import InputError
from strata.workers.backends import BACKENDS, BackendName
from strata.workers.request import SamplingParams

Auto = Literal["auto"]
Name = Annotated[str, Meta(min_length=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Threads = Annotated[int, Meta(ge=1, le=1024)]
Samples = Annotated[int, Meta(ge=1, le=128)]
Tokens = Annotated[int, Meta(ge=1, le=2**31 - 1)]

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(%|b|[kmgt]i?b)\s*", re.IGNORECASE)
_PATH_KEYS = (("planner", "profile"), ("job", "prompts"), ("job", "output"))


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Model(Table, frozen=True):
    source: Name | None = None
    context: Annotated[int, Meta(ge=2, le=2**31 - 1)] | Auto = "auto"
    kv: Literal["f16", "int8"] = "f16"
    kv_resident: Annotated[int, Meta(ge=1, le=2**31 - 1)] | Literal["all"] = "all"
    mtp: Name | None = None


class Cpu(Table, frozen=True):
    threads: Threads | Auto = "auto"
    isa: Literal["auto", "avx512", "avxvnni", "avx2", "portable"] = "auto"


class Device(Table, frozen=True):
    backend: BackendName = "cuda"
    role: Literal["primary", "helper", "peer", "stage"] = "primary"
    expert_cache: str | Literal[0] = "auto"
    index: Annotated[int, Meta(ge=0)] | Auto = "auto"
    threads: Threads = 1
    layers: Annotated[int, Meta(ge=1)] | Auto = "auto"
    reserve: str | Literal[0] = "auto"

    @property
    def is_gpu(self) -> bool:
        return BACKENDS[self.backend].is_gpu

    def reserve_size(self) -> tuple[int | None, float | None]:
        return _parse_size("device.reserve", self.reserve)

    def cache_size(self) -> tuple[int | None, float | None]:
        return _parse_size("device.expert_cache", self.expert_cache)


class Memory(Table, frozen=True):
    experts: str | Literal[0] = "auto"
    pinned: str | Literal[0] = "auto"

    def experts_size(self) -> tuple[int | None, float | None]:
        return _parse_size("memory.experts", self.experts)

    def pinned_size(self) -> tuple[int | None, float | None]:
        return _parse_size("memory.pinned", self.pinned)


class Planner(Table, frozen=True):
    pcie_share: Share | Auto = "auto"
    route_prior: Annotated[float, Meta(ge=0, le=100)] = 0.0
    profile: Name | None = None
    remember: bool = True


class Prefill(Table, frozen=True):
    chunk: Tokens | Auto = "auto"
    parked: str | Literal[0] = "auto"

    def parked_size(self) -> tuple[int | None, float | None]:
        return _parse_size("prefill.parked", self.parked)


class Speculation(Table, frozen=True):
    drafter: Literal["auto", "none", "suffix", "mtp"] = "auto"
    window: Annotated[int, Meta(ge=1, le=64)] = 8
    min_p: Share = 0.25


class Job(Table, frozen=True):
    prompts: Name | None = None
    output: Name | None = None
    # Each of these four is the value itself, or the name of a file that holds it.
    template: Name | None = None
    system: Name | None = None
    schema: Name | dict[str, Any] | None = None
    tools: Name | list[dict[str, Any]] | None = None
    thinking: bool | None = None
    n: Samples = 1
    limit: Annotated[int, Meta(ge=1)] | None = None
    data: list[Name] = []
    keys: list[Name] = []
    encoding: Name | None = None
    sheet: Name | None = None
    slots: Annotated[int, Meta(ge=1, le=4096)] | Auto = "auto"
    state_hash: bool = False


class Supervisor(Table, frozen=True):
    patience_s: Annotated[float, Meta(ge=1, le=86400)] = 60.0


class Config(Table, frozen=True):
    """The contents of a strata.toml, with absolute paths. It can be pickled."""

    version: Literal[1] = 1
    model: Model = Model()
    cpu: Cpu = Cpu()
    device: list[Device] | None = None  # None takes the GPUs that are found; an empty list takes none
    memory: Memory = Memory()
    planner: Planner = Planner()
    prefill: Prefill = Prefill()
    speculation: Speculation = Speculation()
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    job: Job = msgspec.field(default_factory=Job)
    supervisor: Supervisor = Supervisor()

    @classmethod
    def load(
        cls, base: "Config | str | Path | None" = None, overrides: Mapping[str, object] | None = None
    ) -> "Config":
        """A file, another config or the defaults, changed by overrides with dotted keys."""
        values: dict[str, Any] = {}
        if isinstance(base, Config):
            values = msgspec.to_builtins(base)
        elif base is not None:
            values = _read(Path(base))
        for key, value in (overrides or {}).items():
            _override(values, key, value)
        _anchor_paths(values, Path.cwd())
        config = convert(values, cls)
        _refuse_unsupported(config)
        return config


def parse_override(assignment: str) -> tuple[str, object]:
    """Splits the KEY=VALUE of --set. The value is TOML, but a string needs no quotes."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f'--set takes KEY=VALUE, such as sampling.max_tokens=64, not "{assignment}"')
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text


def _parse_size(key: str, value: str | int) -> tuple[int | None, float | None]:
    """Bytes, or else a fraction; neither for "auto"."""
    if value == "auto":
        return None, None
    if value in (0, "0"):
        return 0, None
    if match := _SIZE.fullmatch(str(value)):
        number, unit = float(match[1]), match[2].lower()
        if unit == "%" and number <= 100:
            return None, number / 100
        if unit != "%" and number < 2**63:
            size = int(number * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0]))
            return min(size, 2**62), None
    raise InputError(
        f'{key} must be "auto", a size such as "4GiB" or a share from "0%" to "100%", not "{value}"'
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 (it may be UTF-16); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if isinstance(values.get("device"), dict):
        raise InputError(f"{path}: write [[device]], with two brackets, in place of [device]")
    _anchor_paths(values, path.absolute().parent)
    return values


def _override(values: dict[str, Any], key: str, value: object) -> None:
    *tables, last = key.split(".")
    target: Any = values
    if tables[:1] == ["device"]:
        devices = values["device"] = values.get("device") or []
        if len(tables) != 2 or not isinstance(devices, list) or not tables[1].isdigit():
            raise InputError(f'unknown key "{key}"; did you mean "device.0.{last}"?')
        if tables[1] not in _indices(len(devices) + 1):
            raise InputError(
                f'unknown key "{key}": the next device that can be added is device.{len(devices)}'
            )
        if int(tables[1]) == len(devices):
            devices.append({})
        target, tables = devices[int(tables[1])], []
    for table in tables:
        target = target.setdefault(table, {}) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise InputError(f'unknown key "{key}": "{key.rpartition(".")[0]}" is not a table')
    try:
        target[last] = msgspec.to_builtins(value, enc_hook=os.fspath)  # a copy, which later keys may change
    except TypeError:
        raise InputError(f"{key} cannot be {value!r}") from None


def _indices(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Makes paths absolute. Whatever is not a string is left for the type check to refuse."""
    for table, key in (*_PATH_KEYS, ("model", "source"), ("model", "mtp")):
        value = values[table].get(key) if isinstance(values.get(table), dict) else None
        if isinstance(value, str) and value and (table != "model" or _is_local(value, folder)):
            values[table][key] = str(folder / os.path.expanduser(value))  # noqa: PTH111  (never raises)
    job = values.get("job")
    for key in ("template", "system", "schema", "tools") if isinstance(job, dict) else ():
        if isinstance(text := values["job"].get(key), str):
            path = folder / os.path.expanduser(text)  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113
                values["job"][key] = str(path)


def _is_local(source: str, folder: Path) -> bool:
    without_quant = source.rpartition(":")[0] or source
    looks_local = source.startswith((".", "/", "~")) or without_quant.endswith(".gguf")
    return looks_local or os.path.exists(folder / without_quant)  # noqa: PTH110  (never raises)


def _refuse_unsupported(config: Config) -> None:
    devices = config.device or []
    config.prefill.parked_size()
    config.memory.experts_size()
    config.memory.pinned_size()
    _check_roles([device.role for device in devices])
    is_split = any(device.role == "stage" for device in devices)
    for number, device in enumerate(devices):
        _parse_size(f"device.{number}.expert_cache", device.expert_cache)
        _parse_size(f"device.{number}.reserve", device.reserve)
        if device.layers != "auto" and not (is_split and device.role in ("primary", "stage")):
            raise InputError(f"device.{number}.layers is only for stages, and for a primary that has stages")
    if len({device.backend for device in devices if device.role in ("primary", "stage")}) > 1:
        raise InputError("stages need the primary's backend, as a CPU and a GPU round the trunk differently")


def _check_roles(roles: list[str]) -> None:
    if roles and roles.count("primary") != 1:
        raise InputError(
            f'exactly one device must have role = "primary", which is the default, and '
            f'{roles.count("primary")} do; the others take "helper", "peer" or "stage"'
        )
    helpers = None
    for number, role in enumerate(roles):
        if role in ("primary", "stage"):
            helpers = 0
        elif helpers is None:
            raise InputError(
                f"device.{number} is a {role}, so it must follow the primary or stage that it works for"
            )
        elif (helpers := helpers + 1) > MAX_HELPERS:
            raise InputError(
                f"device.{number} is one too many: a primary or stage takes {MAX_HELPERS} helpers and peers"
            )
