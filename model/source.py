"""Turns whatever names a model into the path of a GGUF file."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from strata.model import model_cache
from strata.model.checkpoint_config import read_config
from strata.model.checkpoint_tokenizer import TOKENIZER_FILES, tokenizer_metadata
from strata.model.convert import DEFAULT_QUANT, checked_quant, converted_bytes
from strata.model.decoder_config import ARCHITECTURES
from strata.model.gguf_file import shard_names
from strata.model.progress import Progress
from strata.model.safetensors_folder import INDEX_FILE, SINGLE_FILE, weight_file_names
from strata.shm.errors import InputError

SizeCheck = Callable[[int], None]

_WITH_QUANT = re.compile(r"(.+):([\w.-]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(source: str, progress: Progress | None = None, check_size: SizeCheck | None = None) -> Path:
    """`source` is a .gguf file, a folder or a hub id; the last two may end in `:quant`.

    Before a download or a conversion, `check_size` gets the bytes of the GGUF to be, and may raise.
    """
    check_size = check_size or (lambda size: None)
    name, quant = source, None
    if (match := _WITH_QUANT.fullmatch(source)) and not _local(source):
        name, quant = match[1], match[2]
    path = _local(name)
    if path and path.is_dir():
        return _from_folder(path, quant, progress, check_size)
    if path and quant:
        raise InputError(f"{name} is a file, and `:{quant}` can follow only a folder or a hub id")
    if path:
        return path
    if name.endswith(".gguf") or not _HUB_ID.fullmatch(name):
        problem = f"there is no file or folder {name!r}, and a hub id looks like owner/model"
        raise InputError(problem, code="model_not_found")
    return model_cache.recall(source) or _from_hub(source, name, quant, progress, check_size)


def _local(name: str) -> Path | None:
    try:
        path = Path(name).expanduser().absolute()
        return path if name and path.exists() else None
    except (OSError, RuntimeError):  # such as a name too long, or the home of no user
        return None


def _from_folder(folder: Path, quant: str | None, progress: Progress | None, check_size: SizeCheck) -> Path:
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    if shards := _choose_gguf(str(folder), [path.relative_to(folder).as_posix() for path in paths], quant):
        return folder / shards[0]
    quant = checked_quant(quant or DEFAULT_QUANT)
    size = converted_bytes(read_config(folder / "config.json", str(folder)), quant)
    return model_cache.converted(folder, str(folder.resolve()), quant, progress, lambda: check_size(size))


def _from_hub(
    source: str, name: str, quant: str | None, progress: Progress | None, check_size: SizeCheck
) -> Path:
    from strata.model.hub import HubRepository  # slow to import, and only a first start needs it

    repository = HubRepository(name)
    if shards := _choose_gguf(name, repository.files, quant):
        if repository.gguf_architecture not in (None, *ARCHITECTURES.values()):
            raise InputError(
                f"{name} has the architecture {repository.gguf_architecture!r}; "
                f"supported are {', '.join(ARCHITECTURES.values())}",
                code="unsupported_architecture",
            )
        if missing := [shard for shard in shards if shard not in repository.files]:
            raise InputError(f"{name} lacks the shards {', '.join(missing)}", code="model_not_found")
        check_size(sum(map(repository.size, shards)))
        snapshot = repository.download(shards, progress)
        path = snapshot / shards[0]
    else:
        quant = checked_quant(quant or DEFAULT_QUANT)
        config = read_config(repository.download(["config.json"]) / "config.json", name)
        check_size(converted_bytes(config, quant))
        small_files = [file for file in (*TOKENIZER_FILES, INDEX_FILE) if file in repository.files]
        snapshot = repository.download(small_files)
        tokenizer_metadata(snapshot, config.vocab_size)  # refuses a foreign tokenizer before the weights come
        repository.download(weight_file_names(snapshot), progress)
        path = model_cache.converted(snapshot, name, quant, progress, lambda: None)
    model_cache.remember(source, path, snapshot)
    return path


def _choose_gguf(place: str, files: list[str], quant: str | None) -> list[str] | None:
    """The shards of the GGUF model that is meant, or None if it is the checkpoint."""
    has_checkpoint = SINGLE_FILE in files or INDEX_FILE in files
    models = _gguf_models(files)
    chosen = list(models)
    if quant:
        # F16 is not part of BF16, nor Q4_K of Q4_K_M.
        word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
        chosen = [first for first in models if PurePosixPath(first).name == quant]
        chosen = chosen or [first for first in models if word.search(first)]
    if has_checkpoint and not (quant and chosen):
        return None
    if len(chosen) == 1:
        return models[chosen[0]]
    if not models:
        problem = f"{place} holds no model: no .gguf file, and no {SINGLE_FILE} or {INDEX_FILE}"
        raise InputError(problem, code="model_not_found")
    problem = f"{len(chosen)} GGUF models" if chosen else "no GGUF model"
    matching = f" matching {quant!r}" if quant else ""
    raise InputError(
        f"{place} holds {problem}{matching}; after a colon, name the type or file of one of: "
        + ", ".join(chosen or models),
        code="model_not_found",
    )


def _gguf_models(files: list[str]) -> dict[str, list[str]]:
    """Each model's shards, by the first of them."""
    models = {}
    for path in map(PurePosixPath, sorted(files)):
        is_model = not path.name.startswith(
            (".", "mmproj", "imatrix")
        )  # the others are a model's accessories
        if path.suffix == ".gguf" and is_model:
            shards = [str(path.with_name(name)) for name in shard_names(path.name)]
            models[shards[0]] = shards
    return models
