"""What a checkpoint's config.json means for its GGUF file. Each family extends this with its own fields."""

from typing import Annotated, Any, ClassVar, Self

import msgspec

from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted, text_name
from strata.model.gguf.mtp import DROPPED_DRAFTER_KEY

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Quantization(msgspec.Struct):
    quant_method: str = "unknown"
    weight_block_size: tuple[Size, Size] | None = None  # the rows and columns that share an FP8 scale


class Config(msgspec.Struct, kw_only=True):
    """The fields have transformers' names and defaults. Those of `rope_parameters` are fields here too."""

    architecture: ClassVar[str]  # GGUF's name for the family
    model_types: ClassVar[tuple[str, ...]]  # and transformers'
    activation_name: ClassVar[str] = "silu"
    # Other names for a field, which count if the config lacks the field itself.
    aliases: ClassVar[dict[str, tuple[str, ...]]] = {
        "num_local_experts": ("num_experts",),
        "num_key_value_heads": ("num_attention_heads",),
    }
    # Checkpoint names that the gguf package does not know, by GGUF's name without the block. In a block
    # they follow the layer's prefix, unless they start with a slash.
    names: ClassVar[Names] = {}

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size | None = None
    intermediate_size: Size
    moe_intermediate_size: Size | None = None
    num_local_experts: Size
    num_experts_per_tok: Size
    max_position_embeddings: Size
    mtp_layers: Count = 0
    dropped_drafter: bool = False  # set by `completed`
    rms_norm_eps: float = 1e-6
    rope_type: str = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    hidden_act: str | None = None
    quantization_config: Quantization | None = None
    # YaRN's parameters
    factor: float | None = None
    original_max_position_embeddings: Size | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale_all_dim: float = 0.0

    @property
    def quantization(self) -> str | None:
        return self.quantization_config.quant_method if self.quantization_config else None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def has_mtp(self) -> bool:
        return self.mtp_layers > 0 and bool(self.mtp_prefixes())

    def unsupported_feature(self) -> str | None:
        """Something in this config that the conversion would get wrong."""
        if quantization := self.quantization_config:
            is_readable = quantization.quant_method == "fp8" and quantization.weight_block_size
            if not is_readable and not self.stored_type("ffn_down_exps"):
                return (
                    f"quantized weights already ({self.quantization}); use the original checkpoint, or a GGUF"
                )
        if self.rope_type != "default" and (
            self.rope_type != "yarn" or not self.factor or self.mscale_all_dim
        ):
            return f"rope scaling ({self.rope_type}) that is not plain YaRN"
        if self.attention_bias and "attn_q.bias" not in self.optional_tensors():
            return "attention biases"
        if self.hidden_act not in (None, self.activation_name):
            return f"the activation {self.hidden_act!r}, not {self.activation_name!r}"
        return None

    def completed(self, checkpoint: Checkpoint) -> Self:
        """This config, corrected by what only the tensors tell.

        A config can promise an MTP layer that was not saved. And GGUF has one expert count, so it cannot
        hold the MTP layer of a model whose other layers were pruned.
        """
        if not (prefixes := self.mtp_prefixes()):
            return self
        router = checkpoint.shape(
            self.names_of(self.wanted(f"blk.{self.num_hidden_layers}.ffn_gate_inp", ()))
        )
        has_mtp = router[:1] == (self.num_local_experts,) and self.is_usual_mtp(checkpoint)
        if not has_mtp:
            checkpoint.skip(prefixes)
        return msgspec.structs.replace(
            self, mtp_layers=int(has_mtp), dropped_drafter=bool(router) and not has_mtp
        )

    def is_usual_mtp(self, checkpoint: Checkpoint) -> bool:
        """False if another kind of drafter has taken the MTP layer's names."""
        return True

    def metadata(self) -> dict[str, Any]:
        prefixed = {f"{self.architecture}.{key}": value for key, value in self.settings().items()}
        dropped = {DROPPED_DRAFTER_KEY: True} if self.dropped_drafter else {}
        return {"general.architecture": self.architecture, **prefixed, **dropped}

    def settings(self) -> dict[str, Any]:
        """The family's GGUF metadata, without the architecture before each key."""
        values = {
            "vocab_size": self.vocab_size,
            "block_count": self.num_hidden_layers + self.has_mtp,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": int(self.head_size * self.partial_rotary_factor),
            "rope.freq_base": self.rope_theta,
            "expert_count": self.num_local_experts,
            "expert_used_count": self.num_experts_per_tok,
        }
        return values | self._yarn_settings() | ({"nextn_predict_layers": 1} if self.has_mtp else {})

    def _yarn_settings(self) -> dict[str, Any]:
        if self.rope_type != "yarn" or not self.factor:
            return {}
        original = self.original_max_position_embeddings or self.max_position_embeddings
        values = {
            "context_length": max(self.max_position_embeddings, min(int(original * self.factor), 2**31)),
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": self.factor,
            "rope.scaling.original_context_length": original,
            "rope.scaling.yarn_beta_fast": self.beta_fast,
            "rope.scaling.yarn_beta_slow": self.beta_slow,
            "rope.scaling.yarn_truncate": self.truncate,
        }
        return values | (
            {"rope.scaling.yarn_attn_factor": self.attention_factor} if self.attention_factor else {}
        )

    def stored_type(self, part: str) -> str | None:
        """The ggml type of a tensor that the checkpoint holds quantized, and that is copied as it is."""
        return None

    def tensor_sizes(self) -> dict[str, int]:
        """The answers to the graph's `weights.size`, which in a GGUF file come from the tensors."""
        return {
            "token_embd": self.vocab_size,
            "ffn_gate_inp": self.num_local_experts,
            "ffn_down": self.intermediate_size,
            "ffn_down_exps": self.expert_width,
        }

    def optional_tensors(self) -> set[str]:
        """The tensors for which the graph's `weights.has` is true: in every block, or in the one named."""
        return set() if self.tie_word_embeddings else {"output"}

    def mtp_prefixes(self) -> tuple[str, ...]:
        """How the names of the MTP layer's tensors start, if the family has one. The first is the block's."""
        return ()

    def is_mtp(self, name: str) -> bool:
        """Whether a checkpoint's tensor belongs to the MTP layer."""
        return text_name(name).startswith(self.mtp_prefixes())

    def wanted(self, name: str, shape: tuple[int, ...]) -> Wanted:
        """Takes a GGUF tensor's name apart."""
        part = name.removesuffix(".weight")
        if not part.startswith("blk."):
            return Wanted(part, "", shape)
        _, layer, part = part.split(".", 2)
        is_mtp = int(layer) == self.num_hidden_layers
        return Wanted(part, self.mtp_prefixes()[0] if is_mtp else f"model.layers.{layer}.", shape)

    def names_of(self, wanted: Wanted) -> list[str]:
        return wanted.names(self.names)

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        """Finds a GGUF tensor in the checkpoint. A family overrides this where the two differ."""
        if wanted.part.endswith("_exps"):
            return checkpoint.experts(wanted, self.names)
        return checkpoint.matrix(self.names_of(wanted), wanted.shape)
