"""What transformers lacks of DeepSeek V4: its MTP layer, and the layout that DeepSeek publishes."""

import json
import shutil
import zlib

import numpy as np

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def add_mtp_layer(path, config, generator):
    """It has the first layer's attention, which is a window alone, and all else of the last layer."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, hidden, streams = load_file(path), config.hidden_size, config.hc_mult
    for name, tensor in list(tensors.items()):
        source = f"model.layers.{0 if '.attn.' in name else config.num_hidden_layers - 1}."
        if name.startswith(source):
            tensors[name.replace(source, "mtp.0.")] = tensor.clone()
    sizes = {"enorm.weight": hidden, "hnorm.weight": hidden, "norm.weight": hidden}
    for name, size in (sizes | {"hc_head_base": streams, "hc_head_scale": 1}).items():
        tensors[f"mtp.0.{name}"] = 0.5 + torch.rand(size, generator=generator)
    square = (hidden, hidden)
    shapes = {"e_proj.weight": square, "h_proj.weight": square, "hc_head_fn": (streams, streams * hidden)}
    for name, shape in shapes.items():
        tensors[f"mtp.0.{name}"] = torch.randn(shape, generator=generator) / shape[1] ** 0.5
    save_file(tensors, path, {"format": "pt"})


def mtp_logits(model, folder, ids):
    """transformers' modules, joined as in llama.cpp's MTP layer. Row t has the token ids[t + 1]."""
    import torch
    from safetensors.torch import load_file

    stored, decoder, calls = load_file(folder / "model.safetensors"), model.model, []
    first, last = decoder.layers[0], decoder.layers[-1]
    last.register_forward_hook(lambda _, args, kwargs, out: calls.append((kwargs, out)), with_kwargs=True)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], stored[f"mtp.0.{name}.weight"], 1e-6)

    with torch.no_grad():
        decoder(torch.tensor([ids[:-1]]), use_cache=False)
        (kwargs, hidden), embedded = calls[0], decoder.embed_tokens(torch.tensor([ids[1:]]))
        x = norm(hidden, "hnorm") @ stored["mtp.0.h_proj.weight"].T
        x += (norm(embedded, "enorm") @ stored["mtp.0.e_proj.weight"].T)[:, :, None]
        last.self_attn = first.self_attn
        decoder.hc_head.load_state_dict(
            {f"hc_{part}": stored[f"mtp.0.hc_head_{part}"] for part in ("fn", "base", "scale")}
        )
        return model.lm_head(norm(decoder.hc_head(last(x, **kwargs)), "norm"))[0].numpy()


def as_published(source, target):
    """Some weights become FP4 or FP8. Returns those weights as floats, by old name."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, target)
    config = json.loads((source / "config.json").read_text())
    rates, scaling = config.pop("compress_rates"), config.pop("rope_parameters")["compress"]
    config |= {
        "compress_ratios": [rates.get(kind, 0) for kind in config.pop("layer_types")] + [0],
        "num_hash_layers": config.pop("mlp_layer_types").count("hash_moe"),
        "rope_scaling": {"type": "yarn"}
        | {key: scaling[key] for key in ("factor", "original_max_position_embeddings")},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "expert_dtype": "fp4",
    }
    (target / "config.json").write_text(json.dumps(config))

    tensors, floats = {}, {}
    for saved, tensor in load_file(source / "model.safetensors").items():
        name = (
            saved.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        )
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        if ".experts." in name:
            # The same in every layer, so that the MTP layer stays a copy.
            generator = np.random.default_rng(zlib.crc32(name.partition(".experts.")[2].encode()))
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
