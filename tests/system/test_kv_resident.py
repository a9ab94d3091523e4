"""With `model.kv_resident` a GPU keeps only some of the KV, and answers as before."""

import pytest
from running import settings
from topologies import devices, outcome, random_ids

from strata.pipeline import Engine, InputError
from strata.workers.memory_plan import plan_memory
from strata.workers.specs import DeviceSpec, RunSpec


def test_the_kv_moves_from_the_devices_budget_to_the_rams(tiny_gguf):
    def plan(tokens):
        sizes = {"context": 4096, "chunk": 64, "slots": 1, "threads": 1, "kv_resident": tokens}
        device = DeviceSpec(backend="cuda")
        return plan_memory(RunSpec(model_path=str(tiny_gguf("qwen4exp")), spin=False, device=device, **sizes))

    whole, half, least = plan(0), plan(2048), plan(1)
    layer_page = 64 * 2 * 2 * 64 * 2  # cells, K and V, KV heads, head dimension, bytes
    assert "paged KV" not in whole.ram
    assert half.ram["paged KV"] == 2 * 65 * layer_page
    saved = whole.device_needs(0)["KV"] - half.device_needs(0)["KV"]
    assert saved == pytest.approx(65 * layer_page, rel=0.01)
    assert least.device_needs(0) == half.device_needs(0)  # one of the two layers must fit whole


def test_dense_latent_attention_keeps_so_many_tokens_and_one_whole_layer(tiny_gguf):
    sizes = {"context": 4096, "chunk": 64, "slots": 1, "threads": 1, "device": DeviceSpec(backend="cuda")}
    whole, part = (
        plan_memory(RunSpec(model_path=str(tiny_gguf("deepseek2")), spin=False, kv_resident=tokens, **sizes))
        for tokens in (0, 1024)
    )
    layers = sum(op.name == "latent_attention" for op in whole.program.ops)
    saved = whole.device_needs(0)["KV"] - part.device_needs(0)["KV"]
    assert saved == pytest.approx(part.ram["paged KV"] * (1 - 16 / 65 - 1 / layers), rel=0.02)


def test_plain_dense_attention_is_refused(tiny_gguf):
    with pytest.raises(InputError, match=r"model\.kv_resident needs sparse or latent attention"):
        Engine(overrides=settings(tiny_gguf("qwen35moe"), model__kv_resident=64))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "kv"),
    [("qwen4exp", "f16"), ("deepseek2", "f16"), ("glm5-next", "int8"), ("deepseek4", "int8")],
)
def test_answers_stay_the_same_while_pages_are_parked_and_shared(architecture, kv, tiny_gguf):
    first, second = random_ids(200, seed=0), random_ids(190, seed=1)
    prompts, answers = [first, second, first[:150] + second[:30], first, second[:100]], []
    for resident, stages in (("all", 0), (64, 0), (64, 2 if architecture == "qwen4exp" else 1)):
        changes = {
            "model__context": 256,
            "model__kv": kv,
            "model__kv_resident": resident,
            "job__slots": 2,
            "job__state_hash": True,
        }
        topology = devices("cuda", *["stage 25%"] * stages, "primary 25%")
        if stages == 2:  # the first has no attention layer
            topology |= {"device.0.layers": 2, "device.1.layers": 1}
        with Engine(overrides=settings(tiny_gguf(architecture, "Q8_0"), topology, **changes)) as engine:
            results = [engine.generate(prompt, max_tokens=12, ignore_eos=True) for prompt in prompts]
        assert results[3].usage.cached_tokens > 100
        answers.append(list(map(outcome, results)))
    assert answers[0] == answers[1] == answers[2]
