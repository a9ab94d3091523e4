"""`strata serve` with nothing but the model in its config, as an agent's user starts it."""

import json
import re

from running import STRATA, started
from scripted_model import write_reciter
from serving import Client, user
from tiny_models import FEW_EXPERTS

# Qwen's XML calls, with the slips that real models make: no </think>, no </parameter>, no <tool_call>.
SCRIPTS = {
    "work": [
        *(b"<think>", b"\nI will look first.\n", b"<tool_call>\n<function=sh>\n<parameter=cmd>\n", b"ls"),
        *(b"\n</function>\n</tool_call>\n", b"<function=mail>\n<parameter=zip>\n123", b"45\n</parameter>\n"),
        b"</function>\n</tool_call>",
    ]
}
TEMPLATE = (
    "{# <think> <tool_call> <function= #}{{ tools | tojson }}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>{{ messages[-1].content }}"
)
METADATA = {
    "tokenizer.chat_template": TEMPLATE,
    "general.sampling.temp": 0.75,
    "general.sampling.top_k": 3,
    "general.sampling.top_p": 0.5,
}
SCHEMAS = {
    "sh": {"type": "object", "properties": {"cmd": {"type": "string"}}},
    "mail": {"$ref": "#/$defs/Mail", "$defs": {"Mail": {"properties": {"zip": {"type": "string"}}}}},
}


def test_an_agents_first_prompt_gets_the_calls_that_the_model_meant(tiny_gguf, tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    source = tiny_gguf("qwen3moe", max_position_embeddings=262_144, **shape, **FEW_EXPERTS)
    write_reciter(source, tmp_path / "model.gguf", SCRIPTS, METADATA)
    (tmp_path / "strata.toml").write_text('[model]\nsource = "model.gguf"\n')

    with started([STRATA, "serve", "--port", 0], tmp_path) as process:
        log = ""
        while not (address := re.search(r"http://127.0.0.1:(\d+)", log)):
            log += (line := process.stderr.readline())
            assert line, log
        assert "temperature 0.75, top_p 0.5, top_k 3 from the model file" in log

        rules = {"role": "system", "content": "Mind rule 7. " * 1600}
        tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
        reply = Client(int(address[1])).chat([rules, *user("[[work]]")], True, tools=tools)

    (choice,) = reply.choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("sh", {"cmd": "ls"}), ("mail", {"zip": "12345"})]
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I will look first.")
    assert reply.usage.prompt_tokens > 20_000 and isinstance(reply.seed, int)
