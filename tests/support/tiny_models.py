"""Tiny random models for tests. Only `tiny_checkpoint` needs torch and transformers."""

import copy
import math
import re
from pathlib import Path

import numpy as np
from deepseek4_checkpoint import add_mtp_layer
from tiny_configs import COMMON, CONFIGS, DENSE_POSITIONS, GLM5_MTP_SOURCE, VOCABULARY
from tiny_configs import END_OF_TEXT as END_OF_TEXT
from tiny_configs import TURN_END as TURN_END
from tiny_configs import TURN_START as TURN_START
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS
from strata.tools.bench.random_weights import random_weights
from strata.tools.bench.scratch_gguf import write_scratch_gguf

ARCHITECTURES = ("granitemoe", "qwen3moe")
HYBRIDS = ("qwen35moe", "qwen4exp")  # with DeltaNet layers, and an MTP layer unless mtp=False
NEWER = ("glm4moe", "minimax-m2", "gpt-oss", "gemma4", "deepseek2", "glm5-next", "deepseek4")
LIKE_GLM = ("glm4moe", "deepseek2")  # these have an MTP layer too, unless mtp=False
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

FEW_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}  # qwen3moe in 3 MB, for tests that copy it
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

_GLM_MTP_NAMES = {"mtp_block.": "", "post_norm.": "shared_head.norm."}
_MTP_NAMES = {  # transformers' module -> the checkpoint's
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def tiny_checkpoint(folder, architecture, seed=0, mtp=True, yarn=None, **config_overrides):
    """Saves a random transformers model and its tokenizer. Overrides use the config class's own names."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    config_class, defaults = CONFIGS[architecture]
    if yarn:
        scaling = {
            "rope_type": "yarn",
            "factor": yarn,
            "original_max_position_embeddings": 64,
            "truncate": True,
        }
        defaults = defaults | {"rope_parameters": defaults["rope_parameters"] | scaling}
    config = getattr(transformers, config_class)(**copy.deepcopy({**COMMON, **defaults, **config_overrides}))
    model = _new_model(config)
    generator = torch.Generator().manual_seed(seed)
    _randomize(model.requires_grad_(False), config, generator)
    if architecture not in HYBRIDS:
        model.get_decoder().norm.weight[::2] *= -1  # or a tied head would mostly repeat the last token
    elif mtp:
        config.mtp_num_hidden_layers = 1
    model.save_pretrained(folder)
    if architecture in (*HYBRIDS, *LIKE_GLM) and mtp:
        layer = _mtp_model(model).layers[0].requires_grad_(False)
        _randomize(layer, config, generator)
        path = Path(folder) / "model.safetensors"
        tensors = load_file(path) | {
            _mtp_name(name, config): tensor for name, tensor in layer.state_dict().items()
        }
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    if architecture == "glm5-next" and mtp:
        _add_glm5_mtp(Path(folder) / "model.safetensors", config, generator)
    if architecture == "deepseek4" and mtp:
        add_mtp_layer(Path(folder) / "model.safetensors", config, generator)
    _tokenizer(architecture).save_pretrained(folder)
    return Path(folder)


def _new_model(config):
    import transformers

    if config.model_type != "glm5_next_text":
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    sizes = ("hidden_size", "intermediate_size", "projection_intermediate_size", "out_hidden_size")
    vision = {"depth": 1, "num_heads": 1, "patch_size": 2, **dict.fromkeys(sizes, 8)}  # it always has a tower
    return transformers.Glm5NextForConditionalGeneration(
        transformers.Glm5NextConfig(text_config=config, vision_config=vision)
    )


def _add_glm5_mtp(path, config, generator):
    import torch
    from safetensors.torch import load_file, save_file

    tensors, hidden = load_file(path), config.hidden_size
    source, own = (f"model.language_model.layers.{n}." for n in (GLM5_MTP_SOURCE, config.num_hidden_layers))
    copied = [name for name in tensors if name.startswith(source) and ".hc_" not in name]
    tensors |= {name.replace(source, own): tensors[name].clone() for name in copied}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{own}{name}.weight"] = 0.5 + torch.rand(hidden, generator=generator)
    tensors[f"{own}eh_proj.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
    save_file(tensors, path, {"format": "pt"})


def _randomize(module, config, generator):
    adds_one = hasattr(config, "linear_num_key_heads")  # to every norm's weight but DeltaNet's
    buffers = [
        each
        for each in module.named_buffers()
        if each[0].endswith(("correction_bias", "layer_scalar", "tid2eid"))
    ]
    for name, parameter in [*module.named_parameters(), *buffers]:
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0, generator=generator)  # some heads remember a hundred tokens
        elif name.endswith("tid2eid"):  # many rows name an expert twice, as in pruned models
            parameter.random_(config.n_routed_experts, generator=generator)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-1, 1, generator=generator)
        elif name.endswith(("bias", "sinks")):
            spread = 0.1 if "correction" in name else 2.0 if "sinks" in name else 0.5
            parameter.normal_(0, spread, generator=generator)
        elif config.model_type == "gpt_oss" and ".experts." in name:  # transposed, and large enough to clamp
            parameter.normal_(
                0, (4 if "gate_up" in name else 0.1) / parameter.shape[1] ** 0.5, generator=generator
            )
        elif config.model_type == "gemma4_text" and name.endswith(
            "q_norm.weight"
        ):  # its scores have no scale
            parameter.uniform_(0.6, 1.4, generator=generator).div_(len(parameter) ** 0.5)
        elif parameter.ndim == 1:
            parameter.uniform_(0.6, 1.4, generator=generator)
            parameter -= float(adds_one and "linear_attn" not in name)
        else:
            parameter.normal_(0, _gain(name, config) / math.sqrt(parameter.shape[-1]), generator=generator)


def _mtp_model(model):
    from transformers.modeling_layers import MtpModel

    model.config.num_mtp_layers = 1
    if hasattr(model.config, "layer_types"):
        model.config.mtp_layer_types = model.config.layer_types[-1:]
    return MtpModel(model, 1).eval()


def _mtp_name(name, config):
    if config.model_type in ("glm4_moe", "deepseek_v3"):
        for module, stored in _GLM_MTP_NAMES.items():
            name = name.replace(module, stored)
        return f"model.layers.{config.num_hidden_layers}.{name}"
    module, rest = name.split(".", 1)
    return f"mtp.{_MTP_NAMES[module]}.{rest}"


def reference_model(folder):
    """The checkpoint as transformers runs it: fp32, with the plainest attention and experts."""
    import torch
    import transformers

    has_tower = "vision_config" in (Path(folder) / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
    ).eval()


def following(routed, tolerance=0.02):
    """A context in which transformers routes as `routed` says: [layer][row] ids, in the order of its calls.

    Rounding can swap two experts that are nearly tied, after which a row could differ by any amount. So the
    oracle takes our choice, and fails if that is not its own within `tolerance` of the scores' range.
    """
    import torch

    waiting = list(routed)

    class Following(torch.overrides.TorchFunctionMode):
        group_size = 0
        stray_rows = 0  # an indexer's near tie changes a row, and so its routing, by more than rounding

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function not in (torch.topk, torch.Tensor.topk) or not waiting:
                return result
            if args[0].ndim != 2:  # the two best experts of each group, or an indexer's blocks
                self.group_size = args[0].shape[-1]
                self.stray_rows = max(self.stray_rows, 3 * (result[1].shape[-1] != 2))
                return result
            if result[1].shape[1:] != waiting[0].shape[1:]:  # the best groups: ours win a near tie
                groups = torch.tensor(waiting[0][: len(args[0])].astype(np.int64)) // self.group_size
                bonus = torch.zeros_like(args[0]).scatter(1, groups, tolerance)
                return (args[0] + bonus).topk(result[1].shape[1])
            ids = torch.tensor(waiting.pop(0)[: len(args[0])].astype(np.int64))
            ours, best = args[0].gather(1, ids), result[0]
            lowest = args[0].nan_to_num(neginf=math.inf).amin(dim=1)
            agrees = best.amin(dim=1) - ours.amin(dim=1) <= tolerance * (best.amax(dim=1) - lowest)
            assert (~agrees).sum() <= self.stray_rows
            return type(result)((ours, ids))

        def __exit__(self, *error):
            super().__exit__(*error)
            assert error[0] or not waiting

    return Following()


def assert_rows_agree(errors, architecture):
    """For an oracle that followed our routing. What is left is that K and V are fp16."""
    assert np.median(errors) < 2e-3
    # An indexer can swap two nearly tied blocks of keys. That changes its row, and later rows a little.
    if architecture in ("qwen4exp", "glm5-next", "deepseek4"):
        assert np.sum(errors[DENSE_POSITIONS:] > 0.15) <= 2
        errors = errors[:DENSE_POSITIONS]
    assert errors.max() < 1e-2


def reference_logits(folder, ids, routed=()):
    import torch

    model = reference_model(folder)
    routed = routed[getattr(model.config, "mlp_layer_types", []).count("hash_moe") :]  # those choose nothing
    with torch.no_grad(), following(routed):
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def reference_mtp_logits(folder, ids, drafts=(), routed=()):
    """The MTP layer's logits. Row t joins the trunk's state after ids[t] to the token ids[t + 1].

    After those len(ids) - 1 rows comes one for each draft, which starts from the state of the row before.
    """
    import torch
    from safetensors.torch import load_file

    model = reference_model(folder)
    mtp = _mtp_model(model)
    layer, stored = mtp.layers[0], load_file(Path(folder) / "model.safetensors")
    layer.load_state_dict({name: stored[_mtp_name(name, model.config)] for name in layer.state_dict()})
    streams = hasattr(layer, "hyper_connection_mixer")
    states, is_glm = [], model.config.model_type in ("glm4_moe", "deepseek_v3")
    for module in (model.model.layers[-1], layer.mtp_block) if streams else (model.model.norm, layer):
        module.register_forward_hook(lambda module, inputs, output: states.append(output))
    with torch.no_grad(), following([*routed, *routed[-1:] * len(drafts)]):
        model(torch.tensor([list(ids[:-1])]))
        hidden = states[-1]
        for count in range(len(drafts) + 1):
            tokens = torch.tensor([[*ids[1:], *drafts[:count]]])
            positions = torch.arange(tokens.shape[1]).expand((1, -1) if is_glm else (4, 1, -1))
            outputs = mtp.forward_layer(0, hidden, positions, None, input_ids=tokens)
            hidden = torch.cat([hidden, states[-1][:, -1:]], dim=1)
        return model.lm_head(outputs)[0].numpy()


def _gain(name, config):
    """The spread of a matrix's outputs, for inputs of unit size."""
    if "ngram_embedding" in name or "input_mix_weight_down" in name or "block_inject" in name:
        return 4.0
    if "router.proj" in name:
        return 30.0  # Gemma's router divides by the root of the hidden size
    if "embed_tokens" in name:
        return 1.5 if config.tie_word_embeddings else 8.0
    if "lm_head" in name and hasattr(config, "hc_count"):
        return 5.0  # the mean of four gated streams is small
    if "lm_head" in name or "router" in name or name.endswith("mlp.gate.weight"):
        return 2.0
    if "o_proj" in name or "down_proj" in name:
        return 2.0 if config.tie_word_embeddings else 1.0
    return 1.2


def _tokenizer(architecture):
    import transformers

    rule = PRE_TOKENIZERS[{"granitemoe": "refact", "qwen3moe": "qwen2"}.get(architecture, "qwen35")]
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


def rewrite(gguf_in, gguf_out, metadata=None, change_tensor=lambda tensor: tensor, added=()):
    """Copies a GGUF file with other metadata (None removes a key) or other tensors (None removes one)."""
    file = GgufFile(gguf_in)
    values = {key: value for key, value in {**file.metadata, **(metadata or {})}.items() if value is not None}
    tensors = [
        change_tensor(PendingTensor(t.name, t.shape, t.type_name, lambda t=t: [file.read(t)]))
        for t in file.tensors.values()
    ]
    write_scratch_gguf(Path(gguf_out), values, [*filter(None, tensors), *added])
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
