"""The models that Strata has on disk: its downloads and its conversions."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from strata.model.gguf.names import matching, shard_names
from strata.model.sources import cache
from strata.model.sources.downloaded import Downloaded, downloads
from strata.shm.errors import InputError

_CHECKPOINT = "checkpoint"  # after the colon, it stands for all files that are not GGUF


@dataclass(frozen=True)
class StoredModel:
    name: str  # a hub id with what follows the colon, or the file name of a local checkpoint's conversion
    kind: str
    size: int
    notes: list[Downloaded] = field(default_factory=list)
    conversion: Path | None = None  # its folder

    @property
    def is_own(self) -> bool:
        return bool(self.notes or self.conversion)

    def remove(self) -> None:
        try:
            for note in self.notes:
                note.remove()
            if self.conversion:
                shutil.rmtree(self.conversion)
            for path, record in cache.records().items():
                if not record.file.exists():
                    path.unlink()
        except OSError as error:
            raise InputError(f"cannot remove {error.filename}: {error.strerror}", "cannot_write") from None


def stored_models() -> list[StoredModel]:
    return sorted([*_downloads(), *_shared(), *_conversions()], key=lambda model: model.name.lower())


def find_stored(name: str) -> list[StoredModel]:
    """What a name means: a listed name, a hub id with a type, or a hub id for all that came from it."""
    models = stored_models()
    if exact := [model for model in models if model.name == name]:
        return exact
    repository, _, quant = name.partition(":")
    own = [model for model in models if model.name.startswith(f"{repository}:")]
    chosen = set(matching([model.name.partition(":")[2] for model in own], quant))
    if not chosen:
        raise InputError(f"no stored model is named {name}; `strata models` lists them", "model_not_found")
    if quant and len(chosen) > 1:
        raise InputError(f"{name} could mean {', '.join(sorted(chosen))}; name one after the colon")
    return [model for model in own if model.name.partition(":")[2] in chosen]


def _downloads() -> Iterator[StoredModel]:
    groups: dict[str, list[tuple[Downloaded, int]]] = defaultdict(list)
    for note in downloads():
        if content := note.content:
            groups[_name(note.repository, note.file)].append((note, content.stat().st_size))
    for name, group in groups.items():
        notes = [note for note, _ in group]
        kind = "download" if all(note.mtime_ns is not None for note in notes) else "unfinished download"
        yield StoredModel(name, kind, sum(size for _, size in group), notes)


def _shared() -> list[StoredModel]:
    """What Strata has used from the hub's cache, but has no record of fetching."""
    found, own = {}, {content.resolve() for note in downloads() if (content := note.content)}
    for record in cache.records().values():
        if record.file.is_relative_to(snapshot := Path(record.snapshot)):
            files = [record.file.with_name(name) for name in shard_names(record.file.name)]
        else:
            files = list(snapshot.glob("*.safetensors"))
        if size := sum(file.stat().st_size for file in files if file.exists() and file.resolve() not in own):
            name = _name(_repository_of(record), files[0].name)
            found[name] = StoredModel(name, "in the hub's cache", size)
    return list(found.values())


def _conversions() -> Iterator[StoredModel]:
    origins = {record.file.parent: _repository_of(record) for record in cache.records().values()}
    for folder in filter(Path.is_dir, cache.conversions_folder().glob("*")):
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        whole = next(folder.glob("*.gguf"), None)
        name = (whole or next(folder.glob("*.gguf.partial"), folder)).name
        if whole and folder in origins:
            name = f"{origins[folder]}:{'mtp-' * name.startswith('mtp-')}{whole.stem.rpartition('-')[2]}"
        yield StoredModel(name, "conversion" if whole else "unfinished conversion", size, conversion=folder)


def _name(repository: str, file: str) -> str:
    return (
        f"{repository}:{shard_names(PurePosixPath(file).name)[0] if file.endswith('.gguf') else _CHECKPOINT}"
    )


def _repository_of(record: cache.Record) -> str:
    return record.source.removeprefix(cache.MTP_OF).partition(":")[0]
