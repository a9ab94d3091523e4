"""Turns whatever names a model into the path of a GGUF file."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from strata.model.architectures import ARCHITECTURES
from strata.model.convert.blueprint import read_config
from strata.model.convert.checkpoint_tokenizer import TOKENIZER_FILES, tokenizer_metadata
from strata.model.convert.config import Config
from strata.model.convert.converter import DEFAULT_QUANT, checked_quant
from strata.model.convert.safetensors_folder import (
    INDEX_FILE,
    SINGLE_FILE,
    copy_tensors,
    tensors_in,
    weight_file_names,
)
from strata.model.gguf.names import gguf_sets, matching, only_match, shard_names
from strata.model.gguf.reader import GgufFile
from strata.model.progress import Progress
from strata.model.sources import cache as model_cache
from strata.model.sources.variants import Folder, ModelVariant, Repository, conversion_variant, gguf_variant
from strata.shm.errors import InputError

SizeCheck = Callable[[int], None]

_WITH_QUANT = re.compile(r"(.+):([\w.-]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(source: str, progress: Progress | None = None, check_size: SizeCheck | None = None) -> Path:
    """`source` is a .gguf file, a folder or a hub id; the last two may end in `:quant`.

    Before a download or a conversion, `check_size` gets the bytes that will be loaded, and may raise.
    """
    check = check_size or (lambda size: None)
    name, quant = _parse(source)
    if isinstance(name, str):
        return model_cache.recall(source) or _from_hub(source, _repository(name), quant, progress, check)
    if not name.is_dir():
        return name
    if shards := _choose_gguf(folder := Folder(name), quant):
        return name / shards[0]
    quant = checked_quant(quant or DEFAULT_QUANT)
    size = conversion_variant(_config(folder), quant).loaded_bytes
    return model_cache.converted(name, str(name.resolve()), quant, progress, lambda: check(size))


def resolve_mtp(source: str, model: Path, progress: Progress | None = None) -> Path:
    """The sidecar with the MTP layer for `model`. Of a checkpoint, only the `mtp.*` tensors are read."""
    name, quant = _parse(source)
    file, record = GgufFile(model), f"the MTP layer of {source}"
    if isinstance(name, str):
        path = model_cache.recall(record) or _mtp_from_hub(record, _repository(name), quant, file, progress)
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


def variants(source: str) -> list[ModelVariant]:
    """Every model that `source` could mean. It fetches no weights."""
    name, quant = _parse(source)
    if isinstance(name, Path) and not name.is_dir():
        return [gguf_variant(Folder(name.parent), shard_names(name.name))]
    repository = Folder(name) if isinstance(name, Path) else _repository(name)
    sets = gguf_sets(repository.files)
    if not _has_checkpoint(repository) and len(chosen := matching(sets, quant)) > 1:
        return [gguf_variant(repository, sets[first]) for first in chosen]
    if shards := _choose_gguf(repository, quant):
        return [gguf_variant(repository, shards)]
    return [conversion_variant(_config(repository), checked_quant(quant or DEFAULT_QUANT))]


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


def _repository(name: str) -> Repository:
    from strata.model.sources.hub import HubRepository  # slow to import, and only a first start needs it

    return HubRepository(name)


def _config(repository: Repository) -> Config:
    return read_config(repository.download(["config.json"]) / "config.json", repository.name)


def _from_hub(
    source: str, hub: Repository, quant: str | None, progress: Progress | None, check: SizeCheck
) -> Path:
    if shards := _choose_gguf(hub, quant):
        if hub.gguf_architecture not in (None, *ARCHITECTURES):
            raise InputError(
                f"{hub.name} has the architecture {hub.gguf_architecture!r}; "
                f"supported are {', '.join(ARCHITECTURES)}",
                code="unsupported_architecture",
            )
        variant = gguf_variant(hub, shards)
        check(variant.loaded_bytes)
        snapshot = hub.download(variant.files, progress)
        path = snapshot / shards[0]
    else:
        quant, config = checked_quant(quant or DEFAULT_QUANT), _config(hub)
        check(conversion_variant(config, quant).loaded_bytes)
        snapshot = hub.download([file for file in (*TOKENIZER_FILES, INDEX_FILE) if file in hub.files])
        tokenizer_metadata(snapshot, config.vocab_size)  # refuses a foreign tokenizer before the weights come
        hub.download(weight_file_names(snapshot), progress)
        path = model_cache.converted(snapshot, hub.name, quant, progress, lambda: None)
    model_cache.remember(source, path, snapshot)
    return path


def _mtp_from_hub(
    record: str, hub: Repository, quant: str | None, model: GgufFile, progress: Progress | None
) -> Path:
    if shards := _choose_gguf(hub, quant, mtp=True):
        snapshot = hub.download(shards, progress)
        model_cache.remember(record, snapshot / shards[0], snapshot)
        return snapshot / shards[0]
    quant = checked_quant(quant or DEFAULT_QUANT)
    is_mtp = _check_mtp_config(hub, model).is_mtp
    snapshot = hub.download([file for file in ("config.json", INDEX_FILE) if file in hub.files])
    with model_cache.scratch_folder(record) as folder:
        if path := model_cache.recall(record):  # another process made it while we waited
            return path
        stored = [tensors_in(hub.open(file)) for file in weight_file_names(snapshot, is_mtp)]
        tensors = {name: tensor for part in stored for name, tensor in part.items() if is_mtp(name)}
        if not tensors:
            raise InputError(f"{hub.name} has no `mtp.*` tensors", code="unsupported_model")
        show = partial(progress, "Downloading the MTP layer") if progress else lambda done, total: None
        copy_tensors(tensors, folder / SINGLE_FILE, show)
        shutil.copyfile(snapshot / "config.json", folder / "config.json")
        path = model_cache.converted(folder, hub.name, quant, progress, lambda: None, mtp=True)
        model_cache.remember(record, path, snapshot)
    return path


def _check_mtp_config(repository: Repository, model: GgufFile) -> Config:
    config = msgspec.structs.replace(_config(repository), mtp_layers=1)  # only the tensors show if it has one
    model.check_mtp(config.metadata(), repository.name)
    return config


def _has_checkpoint(repository: Repository) -> bool:
    return SINGLE_FILE in repository.files or INDEX_FILE in repository.files


def _choose_gguf(repository: Repository, quant: str | None, mtp: bool = False) -> list[str] | None:
    """The shards of the GGUF model or sidecar that is meant, or None if it is the checkpoint."""
    if mtp and quant and (named := [file for file in repository.files if Path(file).name == quant]):
        return named[:1]
    sets = gguf_sets(repository.files, mtp)
    if _has_checkpoint(repository) and not (quant and matching(sets, quant)):
        return None
    if not sets:
        what, pattern = ("MTP layer", "mtp-*.gguf") if mtp else ("model", ".gguf")
        problem = (
            f"{repository.name} holds no {what}: no {pattern} file, and no {SINGLE_FILE} or {INDEX_FILE}"
        )
        raise InputError(problem, code="model_not_found")
    return only_match(repository.name, sets, quant, "MTP sidecar" if mtp else "GGUF model")
