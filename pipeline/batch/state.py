"""What a job fixes when it starts. It lies beside the output, so that a resumed job gives the same bits."""

import importlib.metadata
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from strata.model.gguf.reader import GgufFile
from strata.pipeline import display
from strata.pipeline.batch.outputs.files import replacing, writing
from strata.shm.errors import InputError

VERSION = 2  # covers this file, and how a row's hash and seed are made
SUFFIX = ".strata-job"

_READ_BYTES = 1 << 24
_VERSION_1_AUTO_CONTEXT = 8192
_KEYS_SINCE_VERSION_2 = ["n", "schema", "thinking", "tools", "tool_choice"]


class _Versioned(Struct, frozen=True):
    version: int


class ModelIdentity(Struct, frozen=True, kw_only=True):
    source: str
    hash: str  # of its files' bytes
    stamps: list[list[int]]  # while these stay, the files need not be read again

    def found_in(self, model: GgufFile) -> "ModelIdentity | None":
        """With that model's stamps, if it has the same bytes."""
        stamps = _stamps(model)
        is_same = stamps == self.stamps or hash_model(model) == self.hash
        return msgspec.structs.replace(self, stamps=stamps) if is_same else None


class JobState(_Versioned, frozen=True, kw_only=True):
    started: datetime  # with the zone of that machine, so that the date is the same anywhere
    model: ModelIdentity
    settings: dict[str, Any]  # by dotted key, as the config had them
    resolved: dict[str, Any] = {}  # what those that it left open became
    strata: str
    backend: str  # of the primary device
    tables: list[str] = []  # digests of the output tables that the job wrote, and so may replace
    tabled_bytes: int = 0  # the size of the result rows when the last of those was written

    def changed_circumstances(self, backend: str) -> list[str]:
        """What leaves the answers right, though their last bits may differ."""
        pairs = {"Strata's version": (self.strata, release()), "the backend": (self.backend, backend)}
        return [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]


def identify_model(source: str, model: GgufFile, known_hash: str | None) -> ModelIdentity:
    return ModelIdentity(source=source, hash=known_hash or hash_model(model), stamps=_stamps(model))


def state_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def write_state(state: JobState, path: Path) -> None:
    with writing(path), replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(state)) + b"\n")


def read_state(path: Path) -> JobState:
    """Of any version up to this one. `migrate` brings it up to date."""
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=_Versioned).version
        if not 1 <= version <= VERSION:
            raise InputError(f"{path} is a job of version {version}, and this Strata reads up to {VERSION}")
        return msgspec.json.decode(text, type=JobState)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def migrate(state: JobState, model: GgufFile) -> JobState:
    """Version 1 stored sampling defaults as if they were set, and not what the context "auto" meant."""
    if state.version == VERSION:
        return state
    trained = model.metadata.get(f"{model.architecture}.context_length", _VERSION_1_AUTO_CONTEXT)
    sampling = {key: value for key, value in state.settings.items() if key.startswith("sampling.")}
    resolved = sampling | {"job.data": _KEYS_SINCE_VERSION_2}  # a column with such a name was ignored
    settings = state.settings | dict.fromkeys(sampling)
    if settings.get("model.context") == "auto":
        settings["model.context"] = min(trained, _VERSION_1_AUTO_CONTEXT)
    return msgspec.structs.replace(state, version=VERSION, settings=settings, resolved=resolved)


def release() -> str:
    return importlib.metadata.version("strata-moe")


def hash_model(model: GgufFile) -> str:
    shards, digest, done = [model.files[path] for path in model.paths], xxhash.xxh3_128(), 0
    total = sum(shard.size for shard in shards)
    with display.progress_bars() as progress:
        for shard in shards:
            for start in range(0, shard.size, _READ_BYTES):
                piece = shard.read(start, min(_READ_BYTES, shard.size - start))
                digest.update(piece.data)
                progress("hashing the model", done := done + len(piece), total)
    return digest.hexdigest()


def _stamps(model: GgufFile) -> list[list[int]]:
    states = (os.fstat(model.files[path].descriptor) for path in model.paths)
    return [[state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns] for state in states]
