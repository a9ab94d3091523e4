"""The rows of `strata bench table`."""

from dataclasses import dataclass, field
from typing import Any

from strata.tools.bench.stand_in_kinds import KINDS, QWEN3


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
# They need a load of their own, and only `quarter`, `six-cores` and `all` try them.
_DECODE: dict[str, Any] = {"prompts": [], "peer_layers": False}
_DEEP = _DECODE | {"depth": 32768, "one_text": True}
_DESKTOP = {"cores": 6, "prompts": [150, 4096]}


def _in_vram(gigabytes: int) -> dict[str, Any]:
    return {"prompts": [150, 4096], "vram_total": gigabytes * _GB, "peer_layers": False}


def _family(kind: str, gigabytes: int, layers: int, deep: bool = False) -> Row:
    setup = f"Desktop, {KINDS[kind].model}, {layers} layers, as in {gigabytes} GB" + ", depth of 32K" * deep
    work = _DEEP if deep else {"prompts": [4096]}
    return Row(setup, kind, _DESKTOP | _in_vram(gigabytes) | work, layers, avx2=True)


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
    "long-prompt": Row(
        "Desktop, Flash-Next Q2_0 stand-in, 12 GB",
        FLASH_NEXT,
        _DESKTOP | _in_vram(12) | {"prompts": [16384], "decode": 0, "peer": False},
        avx2=True,
    ),
    "small-flash-next": Row(
        "Small card, Flash-Next Q2_0 stand-in, 12 GB",
        FLASH_NEXT,
        _DESKTOP | _in_vram(12),
        avx2=True,
        card=_SMALL_CARD,
    ),
    "small-mtp": Row(
        "Small card, Flash-Next Q2_0 stand-in, 12 GB",
        FLASH_NEXT,
        _DESKTOP | _in_vram(12) | _DECODE,
        avx2=True,
        card=_SMALL_CARD,
        right_drafts=0.75,
    ),
    "flash-next": Row("Flash-Next Q2_0 stand-in, 12 GB", FLASH_NEXT, _in_vram(12)),
    "desktop-30b": Row(
        "Desktop, 30B stand-in, 25% in VRAM", QWEN3, _DESKTOP | {"peer_layers": False}, avx2=True
    ),
    "small-30b": Row("Small card, 30B stand-in, 25% in VRAM", QWEN3, _DESKTOP, avx2=True, card=_SMALL_CARD),
    "quarter": Row("30B stand-in, 25% in VRAM", QWEN3, {"prompts": [150, 4096]}),
    "six-cores": Row("30B stand-in, 25%, 6 cores", QWEN3, _DESKTOP),
    "eighth": Row("30B stand-in, 12.5% in VRAM", QWEN3, _DECODE | {"vram_share": 0.125}),
    "half": Row("30B stand-in, 50% in VRAM", QWEN3, _DECODE | {"vram_share": 0.5}),
    "deep": Row("30B stand-in, 25%, depth of 32K", QWEN3, _DEEP),
    "all": Row("30B stand-in, all in VRAM", QWEN3, {"prompts": [4096], "vram_share": 1}),
    "launch": Row("30B stand-in, 25% in VRAM", QWEN3),
    "flash-next-iq2": Row("Flash-Next IQ2_XS stand-in, 12 GB", "flash-next-iq2_xs", _in_vram(12)),
    "gpt-oss": _family("gpt-oss-120b", 12, 8),
    "glm-air": _family("glm-4.5-air", 16, 9),
    "minimax": _family("minimax-m2", 24, 6),
    "gemma": _family("gemma-4-26b", 8, 12),
    "glm-4.7": _family("glm-4.7-flash", 8, 12),
    "glm-4.7-deep": _family("glm-4.7-flash", 8, 12, deep=True),
    "glm-5.3": _family("glm-5.3-flash", 24, 8),
    "glm-5.3-deep": _family("glm-5.3-flash", 24, 8, deep=True),
    "deepseek-v4": _family("deepseek-v4-flash", 24, 6),
    "deepseek-v4-deep": _family("deepseek-v4-flash", 24, 6, deep=True),
    "cpu": Row("{model}, no GPU", None, {"prompts": [512], "overrides": {"device": []}}),
    "cpu-avx2": Row(
        "{model}, no GPU, AVX2", None, {"prompts": [512], "overrides": {"device": []}}, avx2=True
    ),
}
