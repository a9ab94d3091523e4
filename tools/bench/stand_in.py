"""Stand-ins for large models: real shapes and types, random weights, realistic routing."""

from pathlib import Path
from typing import Any

from strata.model.architectures.qwen3moe import Qwen3Config
from strata.model.convert.blueprint import planned_tensors
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.model.progress import Progress
from strata.shm.errors import InputError
from strata.tools.bench import stand_in_flash_next as flash_next
from strata.tools.bench.drifting_embedding import embedding_and_head
from strata.tools.bench.scratch_gguf import write_scratch_gguf
from strata.tools.bench.stand_in_weights import RandomMatrices, constant, router, tokenizer_metadata

QWEN3 = "qwen3-30b"
NAMES = {  # by kind
    QWEN3: "stand-in for Qwen3-30B-A3B, random weights",
    **{
        kind: f"stand-in for Qwen3.8-Flash-Next {mix.name}, random weights"
        for kind, mix in flash_next.MIXES.items()
    },
}
FIRST_ID = 1000  # prompts start here or above

_LAYERS = 48
_GAINS = {"attn_norm": 0.02, "ffn_norm": 0.4}  # so that a layer adds about 2% to the residual


def write_stand_in(
    path: Path,
    kind: str,
    progress: Progress | None = None,
    *,
    layers: int = _LAYERS,
    vocabulary: int | None = None,
    experts: int | None = None,
    mtp: bool = False,
) -> None:
    if kind not in NAMES:
        raise InputError(f"there is no stand-in {kind!r}; the kinds are {', '.join(NAMES)}")
    real_vocabulary, real_experts = _real_sizes(kind)
    vocabulary, experts = vocabulary or real_vocabulary, experts or real_experts
    if kind != QWEN3:
        config = flash_next.config(layers, vocabulary, experts, mtp)
        metadata, tensors = flash_next.contents(config, flash_next.MIXES[kind], progress)
    elif mtp:
        raise InputError(f"{QWEN3} has no MTP layer")
    else:
        metadata, tensors = _qwen3(layers, vocabulary, experts, progress)
    metadata |= {"general.name": NAMES[kind], **tokenizer_metadata(vocabulary)}
    write_scratch_gguf(path, metadata, tensors, progress, "Writing the stand-in")


def is_stand_in(file: GgufFile) -> bool:
    return file.metadata.get("general.name") in NAMES.values()


def is_whole(file: GgufFile, kind: str) -> bool:
    """Whether it is that stand-in with the real model's sizes, and no MTP layer."""
    keys = ("block_count", "vocab_size", "expert_count")
    sizes = tuple(file.metadata.get(f"{file.architecture}.{key}") for key in keys)
    return file.metadata.get("general.name") == NAMES[kind] and sizes == (_LAYERS, *_real_sizes(kind))


def _real_sizes(kind: str) -> tuple[int, int]:
    """The vocabulary, and the experts in a layer."""
    return (151936, 128) if kind == QWEN3 else (248320, 512)


def _qwen3(
    layers: int, vocabulary: int, experts: int, progress: Progress | None
) -> tuple[dict[str, Any], list[PendingTensor]]:
    config = Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_local_experts=experts,
        num_experts_per_tok=8,
        max_position_embeddings=40960,
        rope_theta=1e6,
    )
    tensors = embedding_and_head((vocabulary, config.hidden_size), "Q8_0", "Q8_0", progress)
    tensors.append(constant("output_norm.weight", (config.hidden_size,), 1))
    matrices = RandomMatrices()
    for name, planned in planned_tensors(config).items():
        shape = planned.shape
        if not name.startswith("blk."):
            continue
        _, layer, part, _ = name.split(".")
        if len(shape) == 1:
            tensors.append(constant(name, shape, _GAINS.get(part, 1)))
        elif part == "ffn_gate_inp":
            tensors.append(router(name, shape, "F32"))
        else:
            finer = int(layer) % 2 and part in ("attn_v", "ffn_down_exps")
            tensors.append(matrices.matrix(name, shape, "Q6_K" if finer else "Q4_K"))
    return config.metadata(), tensors
