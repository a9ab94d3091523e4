"""How files lay out an MTP layer, and whether a sidecar's layer belongs to a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from strata.model.gguf.names import usual_architecture
from strata.shm.errors import InputError

DROPPED_DRAFTER_KEY = "strata.dropped_drafter"  # a conversion left out a drafter that could not run
FOREIGN_DRAFTERS = ("mtp.", "dspark.")  # how Ollama's and other engines' drafters start, within a model

_DS4_SIDECAR = "deepseek4_mtp_support"  # the ds4 engine's. It names little but its tensors.
_DS4_OWN = ("hc_head_", "e_proj.", "h_proj.", "enorm.", "hnorm.")
_V4_HEAD_MIX = ("output_hc_fn.weight", "output_hc_base.weight", "output_hc_scale.weight")


def promises_absent_layer(metadata: Mapping[str, Any], tensors: Iterable[str]) -> bool:
    """Some files of DeepSeek V4 announce an MTP layer that their block count leaves out."""
    is_promised = metadata["general.architecture"] == "deepseek4" and _setting(
        metadata, "nextn_predict_layers"
    )
    return bool(is_promised) and not any(".nextn." in name for name in tensors)


def mentions_drafter(metadata: Mapping[str, Any], tensors: Iterable[str]) -> bool:
    """Whether the model comes with a drafter of any kind."""
    return DROPPED_DRAFTER_KEY in metadata or any(
        name.startswith(FOREIGN_DRAFTERS) or ".nextn." in name for name in tensors
    )


def layer_count(metadata: Mapping[str, Any]) -> int | None:
    """Without the MTP layers."""
    blocks, drafting = (_setting(metadata, key) for key in ("block_count", "nextn_predict_layers"))
    return blocks - drafting if isinstance(blocks, int) and isinstance(drafting, int) else None


def check_sidecar(model: Mapping[str, Any], sidecar: Mapping[str, Any], names: tuple[object, object]) -> None:
    """Compares their metadata. `names` are theirs, for the error."""
    architecture = sidecar["general.architecture"]
    if architecture == _DS4_SIDECAR and model["general.architecture"] == "deepseek4":
        return
    if architecture in ("dflash", "eagle3") or "dspark" in architecture:
        problem = f"{names[1]} is a DSpark, DFlash or EAGLE drafter, and only MTP layers are supported"
        raise InputError(problem, "unsupported_model")
    ours = _traits(model)
    for trait, value in _traits(sidecar).items():
        if value != ours[trait]:
            problem = f"its {trait} is {value}, and the model's is {ours[trait]}"
            raise InputError(f"{names[1]} is not the MTP layer of {names[0]}: {problem}", "unsupported_model")
    if not _setting(sidecar, "nextn_predict_layers"):
        raise InputError(f"{names[1]} has no MTP layer", "unsupported_model")


def name_in_model(name: str, layers: int) -> str | None:
    """What a sidecar's tensor is called as part of the model. None for its copies of the model's tensors."""
    block = f"blk.{layers}."
    if name in _V4_HEAD_MIX:  # not a copy: llama.cpp stores the layer's own under the model's name
        return name.replace("output_hc", f"{block}nextn.hc_head")
    if name == "mtp.0.norm.weight":
        return f"{block}nextn.shared_head_norm.weight"
    if (part := name.removeprefix("mtp.0.")) != name:
        return block + "nextn." * part.startswith(_DS4_OWN) + part
    return name if name.startswith(block) else None


def _traits(metadata: Mapping[str, Any]) -> dict[str, object]:
    return {
        "architecture": usual_architecture(metadata["general.architecture"]),
        "layer count": layer_count(metadata),
        "hidden size": _setting(metadata, "embedding_length"),
        "expert count": _setting(metadata, "expert_count"),
    }


def _setting(metadata: Mapping[str, Any], key: str) -> Any:
    return metadata.get(f"{metadata['general.architecture']}.{key}", 0)
