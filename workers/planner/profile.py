"""The expert profile: how often each expert was used, kept from run to run."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.graph.expert_layout import ExpertLayout
from strata.shm.errors import InputError, StrataError


class _Profile(msgspec.Struct):
    format: Literal["strata-profile"]
    version: Literal[1]
    uses: list[list[Annotated[int, msgspec.Meta(ge=0, le=2**53)]]]  # [layer][expert]


def read_profile(path: str, layout: ExpertLayout) -> NDArray[np.float64] | None:
    """The uses by key, or None if there is no such file yet."""
    try:
        uses = msgspec.json.decode(Path(path).read_bytes(), type=_Profile).uses
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"planner.profile: {path} is not an expert profile ({error})") from None
    if [len(layer) for layer in uses] != [layout.experts] * layout.layers:
        raise InputError(
            f"planner.profile: {path} is for {len(uses)} layers of {max(map(len, uses), default=0)} experts, "
            f"and this model has {layout.layers} of {layout.experts}; name another file"
        )
    return np.array(uses, np.float64).ravel()


def write_profile(path: str, layout: ExpertLayout, uses: NDArray[np.float64]) -> None:
    profile = _Profile(
        "strata-profile", 1, uses.astype(np.int64).reshape(-1, layout.experts)[: layout.layers].tolist()
    )
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        partial.write_bytes(msgspec.json.encode(profile) + b"\n")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StrataError(f"cannot save the profile at {path}: {error.strerror}") from None
