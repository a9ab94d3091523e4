"""Tiny random models for tests. Only `tiny_checkpoint` needs torch and transformers."""

import math
import re
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from strata.model.gguf_file import GgufFile
from strata.model.gguf_writer import PendingTensor, write_gguf
from strata.model.pre_tokenizers import PRE_TOKENIZERS
from strata.tools.bench.random_weights import random_weights

ARCHITECTURES = ("granitemoe", "qwen3moe")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

FEW_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}  # qwen3moe in 3 MB, for tests that copy it
VOCABULARY = 300  # the last four ids are padding that no text produces
END_OF_TEXT, TURN_START, TURN_END = 0, 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TRAINING_TEXT = (
    "the user asks and the assistant answers. one two three four five. "
    "the router sends each token to the experts, and the system adds their rows in order."
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
}
_GRANITE = {
    "intermediate_size": 256,
    "num_local_experts": 16,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 0.7,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 15000.0},
}
_QWEN = {
    "head_dim": 64,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_experts": 16,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
}


def tiny_checkpoint(folder, architecture, seed=0, **config_overrides):
    """Saves a random transformers model and its tokenizer. Overrides use the config class's own names."""
    import torch
    import transformers

    config_class, defaults = {
        "granitemoe": (transformers.GraniteMoeConfig, _GRANITE),
        "qwen3moe": (transformers.Qwen3MoeConfig, _QWEN),
    }[architecture]
    config = config_class(**{**_COMMON, **defaults, **config_overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.6, 1.4, generator=generator)
            else:
                parameter.normal_(
                    0, _gain(name, config) / math.sqrt(parameter.shape[-1]), generator=generator
                )
        model.model.norm.weight[::2] *= -1  # or a tied head would mostly repeat the last token
    model.save_pretrained(folder)
    _tokenizer(architecture).save_pretrained(folder)
    return Path(folder)


def reference_model(folder):
    """The checkpoint as transformers runs it: fp32, with the plainest attention and experts."""
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def reference_logits(folder, ids):
    import torch

    with torch.no_grad():
        return reference_model(folder)(torch.tensor([list(ids)])).logits[0].numpy()


def _gain(name, config):
    """The spread of a matrix's outputs, for inputs of unit size."""
    if "embed_tokens" in name:
        return 1.5 if config.tie_word_embeddings else 8.0
    if "lm_head" in name or "router" in name or name.endswith("mlp.gate.weight"):
        return 2.0
    if "o_proj" in name or "down_proj" in name:
        return 2.0 if config.tie_word_embeddings else 1.0
    return 1.2


def _tokenizer(architecture):
    import transformers

    rule = PRE_TOKENIZERS["qwen2" if architecture == "qwen3moe" else "refact"]
    tokenizer = Tokenizer(models.BPE())
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = rule.build()
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 5,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TRAINING_TEXT], trainer)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def rewrite(gguf_in, gguf_out, metadata=None, change_tensor=lambda tensor: tensor):
    """Copies a GGUF file with other metadata (None removes a key) or other tensors (None removes one)."""
    file = GgufFile(gguf_in)
    values = {key: value for key, value in {**file.metadata, **(metadata or {})}.items() if value is not None}
    tensors = [
        change_tensor(PendingTensor(t.name, t.shape, t.type_name, lambda t=t: [file.read(t)]))
        for t in file.tensors.values()
    ]
    write_gguf(Path(gguf_out), values, [tensor for tensor in tensors if tensor is not None], durable=False)
    return Path(gguf_out)


def retype(gguf_in, gguf_out, types, seed=0):
    """Rewrites the matrices whose names match a regex in `types` as random blocks of that type.

    The first matching regex counts. Each keeps the spread of the weights that it replaces. Norms stay.
    """
    import gguf

    generator = np.random.default_rng(seed)

    def change(tensor):
        type_name = next((kind for pattern, kind in types.items() if re.search(pattern, tensor.name)), None)
        if type_name is None or len(tensor.shape) == 1:
            return tensor
        (data,) = tensor.pieces()
        spread = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type_name]).std()
        blocks = random_weights(type_name, tensor.shape, spread, generator)
        return PendingTensor(tensor.name, tensor.shape, type_name, lambda: [blocks])

    return rewrite(gguf_in, gguf_out, change_tensor=change)
