"""Turns whatever names a model into the path of a GGUF file."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from strata.model.checkpoint.config import Config
from strata.model.checkpoint.safetensors_folder import (
    INDEX_FILE,
    SINGLE_FILE,
    copy_tensors,
    tensors_in,
    weight_file_names,
)
from strata.model.convert.converter import DEFAULT_QUANT, checked_quant
from strata.model.gguf.names import gguf_sets, matching, only_match
from strata.model.gguf.reader import GgufFile
from strata.model.progress import Progress
from strata.model.sources import cache as model_cache
from strata.model.sources.repository import Folder, Repository
from strata.model.sources.variants import (
    ModelVariant,
    checked,
    config_of,
    conversion_variant,
    gguf_variant,
    model_sets,
    open_header,
    planned_conversion,
)
from strata.shm.errors import InputError

T = TypeVar("T")
Check = Callable[[GgufFile], object]

_WITH_QUANT = re.compile(r"(.+):([\w.-]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_USUAL_TYPES = ("Q4_K_M", "Q8_0")  # what llama.cpp takes from the hub if no type is named


def resolve(source: str, progress: Progress | None = None, check: Check = lambda header: None) -> Path:
    """`source` is a .gguf file, a folder or a hub id; the last two may end in `:quant`.

    Before a download or a conversion, `check` gets the model's header, and may raise.
    """
    name, quant = _parse(source)
    if isinstance(name, str):
        return _fetch(source, name, lambda hub: _from_hub(hub, quant, progress, check))
    if not name.is_dir():
        return name
    if shards := _choose_gguf(folder := Folder(name), quant):
        return name / shards[0]
    quant = checked_quant(quant or DEFAULT_QUANT)
    header = planned_conversion(folder.name, config_of(folder), quant)
    return model_cache.converted(name, str(name.resolve()), quant, progress, lambda: check(header))


def resolve_mtp(source: str, model: Path, progress: Progress | None = None) -> Path:
    """The sidecar with the MTP layer for `model`. Of a checkpoint, only the `mtp.*` tensors are read."""
    name, quant = _parse(source)
    file, record = GgufFile(model), f"{model_cache.MTP_OF}{source}"
    if isinstance(name, str):
        path = _fetch(record, name, lambda hub: _mtp_from_hub(hub, quant, file, progress))
    elif not name.is_dir():
        path = name
    elif shards := _choose_gguf(folder := Folder(name), quant, mtp=True):
        path = name / shards[0]
    else:
        _check_mtp_config(folder, file)
        quant = checked_quant(quant or DEFAULT_QUANT)
        path = model_cache.converted(name, str(name.resolve()), quant, progress, lambda: None, mtp=True)
    GgufFile(model, mtp=path)  # checks that they go together
    return path


def variants(source: str, every_type: bool = True) -> list[ModelVariant]:
    """The models that `source` could mean. It fetches no weights.

    Without `every_type`, a hub id that names no type means the one that a run would fetch.
    """
    name, quant = _parse(source)
    if isinstance(name, str) and (record := model_cache.recall(source)):
        is_conversion = not record.file.is_relative_to(record.snapshot)
        name = record.file if quant or is_conversion or not every_type else name
    if isinstance(name, str):
        return _with_hub(name, lambda hub: _variants_in(hub, quant, () if every_type else _USUAL_TYPES))
    if name.is_dir():
        return _variants_in(Folder(name), quant)
    return [ModelVariant(name.name, 0, partial(checked, partial(GgufFile, name)))]


def _variants_in(
    repository: Repository, quant: str | None, defaults: tuple[str, ...] = ()
) -> list[ModelVariant]:
    sets = model_sets(repository, quant)
    if not (quant or _has_checkpoint(repository)):
        quant = next((each for each in defaults if matching(sets, each)), None)
    if not _has_checkpoint(repository) and len(chosen := matching(sets, quant)) > 1:
        return [gguf_variant(repository, sets[first]) for first in chosen]
    if shards := _choose_gguf(repository, quant):
        return [gguf_variant(repository, shards)]
    return [conversion_variant(repository, checked_quant(quant or DEFAULT_QUANT))]


def _parse(source: str) -> tuple[Path | str, str | None]:
    """A path that exists or a hub id, and what follows the colon."""
    name, quant = source, None
    if (match := _WITH_QUANT.fullmatch(source)) and not _local(source):
        name, quant = match[1], match[2]
    path = _local(name)
    if path and quant and not path.is_dir():
        raise InputError(f"{name} is a file, and `:{quant}` can follow only a folder or a hub id")
    if not path and (name.endswith(".gguf") or not _HUB_ID.fullmatch(name)):
        problem = f"there is no file or folder {name!r}, and a hub id looks like owner/model"
        raise InputError(problem, code="model_not_found")
    return path or name, quant


def _local(name: str) -> Path | None:
    try:
        path = Path(name).expanduser().absolute()
        return path if name and path.exists() else None
    except (OSError, RuntimeError):  # such as a name too long, or the home of no user
        return None


def _fetch(source: str, name: str, fetch: Callable[[Repository], Path]) -> Path:
    """What the source led to before, with no request. Otherwise fetches it, and remembers the result."""
    record = model_cache.recall(source)
    if record and not record.is_superseded():
        return record.file

    def fetch_and_remember(hub: Repository) -> Path:
        path = fetch(hub)
        hub.mark_current()
        model_cache.remember(source, path, hub.folder)
        return path

    try:
        return _with_hub(name, fetch_and_remember)
    except InputError as error:
        if record and error.code == "download_failed":
            return record.file
        raise


def _with_hub(name: str, use: Callable[[Repository], T]) -> T:
    """Uses the hub's current revision. If the hub cannot be asked, uses the newest download that serves."""
    from strata.model.sources import hub  # slow to import, and only a first start needs it

    try:
        repository = hub.HubRepository(name)
    except InputError:
        for snapshot in hub.snapshots(name):
            try:
                return use(Folder(snapshot, name))
            except InputError as error:
                if error.code != "model_not_found":
                    raise
        raise
    return use(repository)


def _from_hub(hub: Repository, quant: str | None, progress: Progress | None, check: Check) -> Path:
    if shards := _choose_gguf(hub, quant, defaults=_USUAL_TYPES):
        check(header := gguf_variant(hub, shards).header())
        return (
            hub.download([path.relative_to(hub.folder).as_posix() for path in header.paths], progress)
            / shards[0]
        )
    quant = checked_quant(quant or DEFAULT_QUANT)
    check(conversion_variant(hub, quant).header())
    hub.download([INDEX_FILE] if INDEX_FILE in hub.files else [])
    snapshot = hub.download(weight_file_names(hub.folder), progress)
    return model_cache.converted(snapshot, hub.name, quant, progress, lambda: None)


def _mtp_from_hub(hub: Repository, quant: str | None, model: GgufFile, progress: Progress | None) -> Path:
    if shards := _choose_gguf(hub, quant, mtp=True):
        model.check_mtp(open_header(hub, shards).metadata, f"{hub.name}/{shards[0]}")
        return hub.download(shards, progress) / shards[0]
    quant = checked_quant(quant or DEFAULT_QUANT)
    is_mtp = _check_mtp_config(hub, model).is_mtp
    snapshot = hub.download([file for file in ("config.json", INDEX_FILE) if file in hub.files])
    stored = [tensors_in(hub.open(file)) for file in weight_file_names(snapshot, is_mtp)]
    tensors = {name: tensor for part in stored for name, tensor in part.items() if is_mtp(name)}
    if not tensors:
        raise InputError(f"{hub.name} has no tensors of an MTP layer", code="unsupported_model")
    show = partial(progress, "Downloading the MTP layer") if progress else lambda done, total: None

    def fetch_tensors(folder: Path) -> None:
        copy_tensors(tensors, folder / SINGLE_FILE, show)
        shutil.copyfile(snapshot / "config.json", folder / "config.json")

    return model_cache.converted_mtp(fetch_tensors, hub.name, snapshot.name, quant, progress)


def _check_mtp_config(repository: Repository, model: GgufFile) -> Config:
    config = msgspec.structs.replace(
        config_of(repository), mtp_layers=1
    )  # only the tensors show if it has one
    model.check_mtp(config.metadata(), repository.name)
    return config


def _has_checkpoint(repository: Repository) -> bool:
    return SINGLE_FILE in repository.files or INDEX_FILE in repository.files


def _choose_gguf(
    repository: Repository, quant: str | None, mtp: bool = False, defaults: tuple[str, ...] = ()
) -> list[str] | None:
    """The shards of the GGUF model or sidecar that is meant, or None if it is the checkpoint."""
    if mtp and quant and (named := [file for file in repository.files if Path(file).name == quant]):
        return named[:1]
    sets = gguf_sets(repository.files, mtp=True) if mtp else model_sets(repository, quant)
    if _has_checkpoint(repository) and not (quant and matching(sets, quant)):
        return None
    if not sets:
        what, pattern = ("MTP layer", "mtp-*.gguf") if mtp else ("model", ".gguf")
        problem = (
            f"{repository.name} holds no {what}: no {pattern} file, and no {SINGLE_FILE} or {INDEX_FILE}"
        )
        raise InputError(problem, code="model_not_found")
    quant = quant or next((each for each in defaults if matching(sets, each)), None)
    return only_match(repository.name, sets, quant, "MTP sidecar" if mtp else "GGUF model")
