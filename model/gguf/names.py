"""What names say: which GGUF files belong together, and which file or architecture is meant."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from strata.shm.errors import InputError

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
# As llama.cpp's converter names its files.
_MTP, _TABLE, _WITHOUT_TABLE = "mtp-", "ple-", "no-ple-"
_ACCESSORIES = (".", "mmproj", "imatrix", "dspark-", "dflash-", "eagle3-", _MTP, _TABLE)
# Files that were published before llama.cpp settled on a name. Their keys start with their own spelling.
_EARLY_ARCHITECTURES = {"glm5next": "glm5-next"}


def usual_architecture(name: str) -> str:
    return _EARLY_ARCHITECTURES.get(name, name)


def shard_names(name: str) -> list[str]:
    """The names of all files in the set that `name` belongs to. A whole file is a set of one."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def gguf_sets(files: Iterable[str], mtp: bool = False) -> dict[str, list[str]]:
    """The shards of each model, or of each MTP sidecar, by the first of them."""
    sets = {}
    for path in map(PurePosixPath, sorted(files)):
        wanted = path.name.startswith(_MTP) if mtp else not path.name.startswith(_ACCESSORIES)
        if path.suffix == ".gguf" and wanted:
            shards = [str(path.with_name(name)) for name in shard_names(path.name)]
            sets[shards[0]] = shards
    return sets


def matching(firsts: Iterable[str], quant: str | None) -> list[str]:
    """The models that match a type, such as Q4_K_M, or a file name."""
    if not quant:
        return list(firsts)
    # F16 is not part of BF16, nor Q4_K of Q4_K_M.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    named = [first for first in firsts if PurePosixPath(first).name == quant]
    return named or [first for first in firsts if word.search(first)]


def only_match(place: str, sets: dict[str, list[str]], quant: str | None, noun: str) -> list[str]:
    chosen = matching(sets, quant)
    if len(chosen) == 1:
        return sets[chosen[0]]
    problem = f"{len(chosen)} {noun}s" if chosen else f"no {noun}"
    problem += f" matching {quant!r}" if quant else ""
    choices = ", ".join(chosen or sets)
    raise InputError(
        f"{place} holds {problem}; after a colon, name the type or file of one of: {choices}",
        code="model_not_found",
    )


def table_file(first_shard: str, files: Iterable[str]) -> str | None:
    """The file beside a model that holds its n-gram table: the one of its name, or the only one."""
    model = PurePosixPath(first_shard)
    tables = [
        path
        for path in map(PurePosixPath, files)
        if path.parent == model.parent and path.name.startswith(_TABLE) and path.suffix == ".gguf"
    ]
    match = _SHARD_NAME.fullmatch(model.name)
    stem = (match["stem"] if match else model.stem).removeprefix(_WITHOUT_TABLE)
    tables = [path for path in tables if path.stem == _TABLE + stem] or tables
    return str(tables[0]) if len(tables) == 1 else None
