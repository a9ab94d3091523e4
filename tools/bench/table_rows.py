"""The rows of `strata bench table`."""

from dataclasses import dataclass, field
from typing import Any

from strata.tools.bench.stand_in import QWEN3


@dataclass(frozen=True)
class Row:
    setup: str
    kind: str | None  # of stand-in; None: the real model, without a GPU
    options: dict[str, Any] = field(default_factory=dict)  # of the comparison
    layers: int | None = None  # fewer than the model has, with the VRAM in proportion
    avx2: bool = False  # whether both sides keep to it
    card: dict[str, int] | None = None  # the arguments of hooks.small_card; llama.cpp cannot be confined so
    right_drafts: float | None = None  # Strata with MTP drafts that are right so often, against itself


FLASH_NEXT = "flash-next-q2_0"
_GB = 10**9
_SMALL_CARD = {"architecture": 86, "processors": 32}

# llama.cpp reads prompts from its expert cache too, so whole layers on the GPU save it no more transfers.
# They need a load of their own, and only the 30B rows at 25% try them.
_DECODE: dict[str, Any] = {"prompts": [], "peer_layers": False}
_DESKTOP = {"cores": 6, "prompts": [150, 4096]}


def _in_vram(gigabytes: int) -> dict[str, Any]:
    return {"prompts": [150, 4096], "vram_total": gigabytes * _GB, "peer_layers": False}


def _family(name: str, kind: str, gigabytes: int, layers: int) -> Row:
    options = _DESKTOP | _in_vram(gigabytes) | {"prompts": [4096]}
    return Row(f"Desktop, {name}, {layers} layers, as in {gigabytes} GB", kind, options, layers, avx2=True)


# In an order that lets a row use the file and the peers of the one before.
ROWS = {
    "desktop-flash-next": Row(
        "Desktop, Flash-Next Q2_0 stand-in, 12 GB", FLASH_NEXT, _DESKTOP | _in_vram(12), avx2=True
    ),
    "desktop-mtp": Row(
        "Desktop, Flash-Next Q2_0 stand-in, 12 GB",
        FLASH_NEXT,
        _DESKTOP | _in_vram(12) | _DECODE,
        avx2=True,
        right_drafts=0.75,
    ),
    "small-flash-next": Row(
        "Small card, Flash-Next Q2_0 stand-in, 12 GB",
        FLASH_NEXT,
        _DESKTOP | _in_vram(12),
        avx2=True,
        card=_SMALL_CARD,
    ),
    "flash-next": Row("Flash-Next Q2_0 stand-in, 12 GB", FLASH_NEXT, _in_vram(12)),
    "desktop-30b": Row("Desktop, 30B stand-in, 25% in VRAM", QWEN3, _DESKTOP, avx2=True),
    "small-30b": Row("Small card, 30B stand-in, 25% in VRAM", QWEN3, _DESKTOP, avx2=True, card=_SMALL_CARD),
    "quarter": Row("30B stand-in, 25% in VRAM", QWEN3, {"prompts": [150, 4096]}),
    "six-cores": Row("30B stand-in, 25%, 6 cores", QWEN3, _DESKTOP),
    "eighth": Row("30B stand-in, 12.5% in VRAM", QWEN3, _DECODE | {"vram_share": 0.125}),
    "half": Row("30B stand-in, 50% in VRAM", QWEN3, _DECODE | {"vram_share": 0.5}),
    "deep": Row("30B stand-in, 25%, depth of 32K", QWEN3, _DECODE | {"depth": 32768, "one_text": True}),
    "all": Row("30B stand-in, all in VRAM", QWEN3, {"prompts": [4096], "vram_share": 1}),
    "launch": Row("30B stand-in, 25% in VRAM", QWEN3),
    "flash-next-iq2": Row("Flash-Next IQ2_XS stand-in, 12 GB", "flash-next-iq2_xs", _in_vram(12)),
    "gpt-oss": _family("gpt-oss-120b stand-in", "gpt-oss-120b", 12, 8),
    "glm-air": _family("GLM-4.5-Air stand-in", "glm-4.5-air", 16, 9),
    "minimax": _family("MiniMax-M2 stand-in", "minimax-m2", 24, 6),
    "gemma": _family("Gemma 4 26B stand-in", "gemma-4-26b", 8, 12),
    "glm-flash": _family("GLM-4.7-Flash stand-in", "glm-4.7-flash", 8, 16),
    "cpu": Row("{model}, no GPU", None, {"prompts": [512], "overrides": {"device": []}}),
    "cpu-avx2": Row(
        "{model}, no GPU, AVX2", None, {"prompts": [512], "overrides": {"device": []}}, avx2=True
    ),
}
