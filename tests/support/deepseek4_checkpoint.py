"""Rewrites a tiny DeepSeek V4 checkpoint in the layout that DeepSeek publishes."""

import json
import shutil

import numpy as np

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def as_published(source, target):
    """Some weights become FP4 or FP8. Returns those weights as floats, by old name."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, target)
    config, generator = json.loads((source / "config.json").read_text()), np.random.default_rng(0)
    rates, scaling = config.pop("compress_rates"), config.pop("rope_parameters")["compress"]
    config |= {
        "compress_ratios": [rates.get(kind, 0) for kind in config.pop("layer_types")],
        "num_hash_layers": config.pop("mlp_layer_types").count("hash_moe"),
        "rope_scaling": {"type": "yarn"}
        | {key: scaling[key] for key in ("factor", "original_max_position_embeddings")},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "expert_dtype": "fp4",
    }
    (target / "config.json").write_text(json.dumps(config))

    tensors, floats = {"mtp.0.enorm.weight": torch.ones(8)}, {}
    for saved, tensor in load_file(source / "model.safetensors").items():
        name = (
            saved.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        )
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        if ".experts." in name:
            codes = generator.integers(0, 16, tensor.shape, np.uint8)
            exponents = generator.integers(121, 123, (len(codes), codes.shape[1] // 32), np.uint8)
            tensors[name] = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            floats[saved] = FP4[codes] * (2.0 ** (exponents - 127.0)).repeat(32, axis=1)
        elif ".attn.wq_a." in name:
            exponents = np.array([[124, 123]], np.uint8)[:, : -(-tensor.shape[1] // 128)]
            tensors[name] = (tensor * 8).to(torch.float8_e4m3fn)
            scales = (2.0 ** (exponents - 127.0)).repeat(128, axis=1)[:, : tensor.shape[1]]
            floats[saved] = tensors[name].float().numpy() * scales
        else:
            tensors[name] = tensor
            continue
        tensors[name.replace(".weight", ".scale")] = torch.tensor(exponents).view(torch.float8_e8m0fnu)
    save_file(tensors, target / "model.safetensors")
    return floats
