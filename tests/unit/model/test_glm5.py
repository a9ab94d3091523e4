"""GLM-5.3-Flash's MTP layer. Its trunk is tested with the other families'."""

import numpy as np
import pytest
from bare import Bare
from oracle import row_errors
from tiny_models import GLM5_MTP_SOURCE, assert_rows_agree, following, reference_model
from topologies import DEVICES, random_ids

IDS = random_ids(61, seed=0)


def expected_drafts(folder, routed):
    """transformers' own attention and experts, joined by an ordinary residual as in llama.cpp's MTP layer."""
    import torch
    from safetensors.torch import load_file

    model, stored = reference_model(folder), load_file(folder / "model.safetensors")
    decoder, calls = model.get_decoder(), []
    layer = decoder.layers[GLM5_MTP_SOURCE]
    layer.self_attn.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)

    def own(name):
        return stored[f"model.language_model.layers.{len(decoder.layers)}.{name}.weight"]

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], own(name), 1e-6)

    with torch.no_grad(), following(routed):
        hidden = decoder(torch.tensor([IDS[:-1]]), use_cache=False).last_hidden_state
        joined = [norm(decoder.embed_tokens(torch.tensor([IDS[1:]])), "enorm"), norm(hidden, "hnorm")]
        x = torch.cat(joined, dim=-1) @ own("eh_proj").T
        x += layer.self_attn(**calls[0] | {"hidden_states": layer.input_layernorm(x)})[0]
        x += layer.mlp(layer.post_attention_layernorm(x))
        return model.lm_head(norm(x, "shared_head.norm"))[0].numpy()


@pytest.mark.parametrize("backend", DEVICES)
def test_the_mtp_layer_agrees_with_transformers_modules(backend, checkpoint, tiny_gguf):
    bare, drafted = Bare(backend, tiny_gguf("glm5-next")), []
    for start, end in ((0, 30), (30, 31), (31, 60)):
        bare.run((0, IDS, start, end, end - start))
        drafted.append(bare.draft((0, IDS, start, end, end - start)))
    expected = expected_drafts(checkpoint("glm5-next"), bare.routed)
    assert_rows_agree(row_errors(np.concatenate(drafted), expected), "glm5-next")
    assert set(bare.hash(0, 60)) == {"kv", "delta_rule", "indexer"}
