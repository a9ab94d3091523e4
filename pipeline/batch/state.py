"""What a job fixes when it starts. It lies beside the output, so that a resumed job gives the same bits."""

import importlib.metadata
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from strata.model.gguf.reader import GgufFile
from strata.pipeline import display
from strata.pipeline.batch.output import replacing
from strata.pipeline.config import Config
from strata.shm.errors import InputError, StrataError

VERSION = 1  # covers this file, and how a row's hash and seed are made
SUFFIX = ".strata-job"

_READ_BYTES = 1 << 24


class _Versioned(Struct, frozen=True):
    version: int


class ModelIdentity(Struct, frozen=True, kw_only=True):
    source: str
    hash: str  # of its files' bytes
    stamps: list[list[int]]  # while these stay, the files need not be read again


class JobState(_Versioned, frozen=True, kw_only=True):
    started: datetime  # with the zone of that machine, so that the date is the same anywhere
    model: ModelIdentity
    settings: dict[str, Any]
    strata: str
    backend: str  # of the primary device


def new_state(config: Config, model_path: Path, model_hash: str, backend: str, started: datetime) -> JobState:
    model = ModelIdentity(source=str(config.model.source), hash=model_hash, stamps=_stamps(model_path))
    return JobState(
        VERSION, started=started, model=model, settings=_settings(config), strata=_release(), backend=backend
    )


def state_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def write_state(state: JobState, path: Path) -> None:
    try:
        with replacing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(state)) + b"\n")
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror}") from None


def read_state(path: Path) -> JobState:
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise InputError(f"{path} is a job of version {version}, and this Strata reads {VERSION}")
        return msgspec.json.decode(text, type=JobState)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def changed_settings(state: JobState, config: Config) -> list[str]:
    before = _settings(Config()) | state.settings  # a key that is newer than the job had its default
    return [
        f"{key} was {_json(before[key])} and is now {_json(value)}"
        for key, value in _settings(config).items()
        if value != before[key]
    ]


def is_same_model(model: ModelIdentity, path: Path) -> bool:
    return _stamps(path) == model.stamps or hash_model(path) == model.hash


def changed_circumstances(state: JobState, backend: str) -> list[str]:
    """What leaves the answers right, though their last bits may differ."""
    pairs = {"Strata's version": (state.strata, _release()), "the backend": (state.backend, backend)}
    return [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]


def hash_model(path: Path) -> str:
    shards, digest, done = GgufFile(path).paths, xxhash.xxh3_128(), 0
    total = sum(shard.stat().st_size for shard in shards)
    with display.progress_bars() as progress:
        for shard in shards:
            with shard.open("rb", buffering=0) as file:
                while piece := file.read(_READ_BYTES):
                    digest.update(piece)
                    progress("hashing the model", done := done + len(piece), total)
    return digest.hexdigest()


def _stamps(path: Path) -> list[list[int]]:
    states = (shard.stat() for shard in GgufFile(path).paths)
    return [[state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns] for state in states]


def _settings(config: Config) -> dict[str, Any]:
    """The keys that a result depends on."""
    sampling = msgspec.json.decode(msgspec.json.encode(config.sampling))
    return {
        "model.context": config.model.context,
        "model.kv": config.model.kv,
        "planner.route_prior": config.planner.route_prior,
        "job.state_hash": config.job.state_hash,
        **{f"sampling.{key}": value for key, value in sampling.items()},
    }


def _release() -> str:
    return importlib.metadata.version("strata-moe")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
