import re

import numpy as np
from tiny_models import rewrite

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor
from strata.model.text.tokenizer import Tokenizer
from strata.tools.inspect.model import show_model, show_tokens


def test_a_model_shows_even_with_a_type_that_cannot_run(tiny_gguf, tmp_path, capsys):
    def change(tensor):
        if tensor.name == "blk.1.ffn_up_exps.weight":
            return PendingTensor(
                tensor.name, tensor.shape, "Q8_1", lambda: [np.zeros(2 * tensor.nbytes, np.uint8)]
            )
        return tensor

    metadata = {"general.name": "[/bold] :smile:", "general.description": "\x1b[2J"}
    show_model(str(rewrite(tiny_gguf("qwen3moe", "Q4_0"), tmp_path / "m.gguf", metadata, change)))
    output = capsys.readouterr().out
    assert f"experts: {3 * 16 * 3 * 256 * 256:,} in 5.9 MB, 5.00 bits each" in output
    assert "unsupported types: Q8_1" in output
    assert re.search(r"blk\.\*\.ffn_up_exps.weight +16 x 256 x 256 +2 Q4_0, 1 Q8_1", output)
    assert "[/bold] :smile:" in output
    assert "\x1b" not in output


def test_an_ngram_table_is_no_part_of_the_trunk(tiny_gguf, capsys):
    show_model(str(tiny_gguf("qwen4exp")))
    counts = re.findall(r"^(.+): ([\d,]+) in ", capsys.readouterr().out, re.MULTILINE)
    whole, *parts = (int(count.replace(",", "")) for _, count in counts)
    assert counts[-1][0].startswith("n-gram table") and sum(parts) == whole


def test_tokens_show_which_are_control_tokens(tiny_gguf, capsys):
    path, text = tiny_gguf("qwen3moe"), "[/red] <|im_end|>"
    show_tokens(str(path), text, chat=True)
    output = capsys.readouterr().out
    ids = Tokenizer(GgufFile(path)).encode_chat([{"role": "user", "content": text}])
    assert f"{len(ids)} tokens: {ids}" in output
    assert re.findall(r"'(\S+)' +control", output) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    show_tokens(str(path), text, chat=False)
    assert "control" not in capsys.readouterr().out
