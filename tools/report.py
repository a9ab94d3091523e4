"""The JSON file of `--report`."""

import importlib.metadata
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from strata.pipeline import InputError, StrataError
from strata.pipeline.launch.gpus import find_gpus
from strata.pipeline.recording import VERSION as RECORDING_VERSION
from strata.pipeline.recording import Recording, RecordingEngine
from strata.workers.messages import Statistics

T = TypeVar("T")

VERSION = 1  # rises when a field changes its meaning or goes, not when one is added
# The keys of `resolved` that differ from RunSpec's fields. The first two follow the config's keys.
_RESOLVED_KEYS = {"offloaded_bytes": "parked_bytes", "speculation_rows": "window", "adaptive_chunk": "paced"}


class _Versioned(Struct):
    version: int


class _Report(_Versioned):
    statistics: Statistics


class _RecordingVersion(Struct):
    recording: _Versioned | None = None


class _Recorded(Struct):
    recording: Recording


def write_report(path: Path, engine: RecordingEngine, statistics: Statistics) -> None:
    uses_gpu = engine.spec.device is not None and engine.spec.device.is_gpu
    resolved = msgspec.structs.asdict(engine.spec)
    del resolved["descriptors"]  # they mean nothing outside this process
    report = {
        "version": VERSION,
        "strata": importlib.metadata.version("strata-moe"),
        "config": engine.config,
        "resolved": {_RESOLVED_KEYS.get(name, name): value for name, value in resolved.items()},
        "hardware": {**msgspec.structs.asdict(engine.machine), "gpus": find_gpus() if uses_gpu else []},
        "statistics": statistics,
        "recording": engine.recording(),
    }
    try:
        path.write_bytes(msgspec.json.encode(report) + b"\n")
    except OSError as error:
        raise StrataError(f"cannot write the report to {path}: {error.strerror}") from None


def read_statistics(path: Path) -> Statistics:
    return _read(path, _Report).statistics


def read_recording(path: Path) -> Recording:
    found = _read(path, _RecordingVersion).recording
    if found is None:
        raise InputError(f"{path} is from a Strata that recorded no timeline; repeat the run with --report")
    if found.version != RECORDING_VERSION:
        raise InputError(
            f"{path} holds a recording of version {found.version}, and this Strata reads {RECORDING_VERSION}"
        )
    return _read(path, _Recorded).recording


def _read(path: Path, part: type[T]) -> T:
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise InputError(f"{path} is a report of version {version}, and this Strata reads {VERSION}")
        return msgspec.json.decode(text, type=part)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a report from `strata run --report`: {error}") from None
