"""Each family's tokenizer, against llama.cpp's published cases and the `tokenizers` library."""

import base64
import functools
import json
import random
import shutil
import unicodedata

import numpy as np
import pytest
import tokenizers
from chat_formats import byte_tokenizer, parsed, tokenizer_of
from gguf.vocab import bytes_to_unicode
from published import llama_cpp_files, template, tokenizer_folder
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from strata.model.convert.checkpoint_tokenizer import tokenizer_metadata
from strata.model.gguf.reader import GgufFile
from strata.model.text.chat import Tool
from strata.model.text.grammar import Constraint
from strata.model.text.matcher import GrammarCompiler
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS
from strata.model.text.template import Conversation
from strata.model.text.tokenizer import TooManyTokens
from strata.shm.errors import InputError

TEXTS = [
    "It's 1234567 o'clock; WE'LL see camelCaseWords, HTTPServer and path/to/file.\r\n//x",
    "a  1 b   22\n\n\n    3\t\r\n x  ",
    "café cafe\u0301 ÉtéÉté Привет, мИр € 中文かな 🙂 नमस्ते \u2028 \x00\x7f",
    "def f(x):\n    return {x: [1, 2]}  # <think> a < b .foo",
]
_WORDS = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
O200K = (
    rf"{_WORDS}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_WORDS}{_UPPER}+{_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
GLM = rf"{_ENDINGS}|{_WORDS}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


@functools.cache
def published(name):
    return tokenizer_of(GgufFile(llama_cpp_files() / f"models/ggml-vocab-{name}.gguf").metadata)


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "refact"])
def test_llama_cpps_published_cases(name):
    tokenizer, path = published(name), llama_cpp_files() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # llama.cpp leaves out Qwen's normalizer
        ids = tokenizer.encode_pieces([text])
        assert ids == list(map(int, line.split())), text
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "refact"])
def test_a_long_text_has_the_same_tokens_in_slices(name, monkeypatch):
    tokenizer, choose = published(name), random.Random(0)
    text = "".join(choose.choices([*" ".join(TEXTS).split(" "), " ", " ", "\n", "\n", "'s", "."], k=3000))
    whole = tokenizer.encode(text)
    monkeypatch.setattr("strata.model.text.tokenizer._SLICE_CHARACTERS", 1)
    assert tokenizer.encode(text) == whole
    with pytest.raises(TooManyTokens):
        tokenizer.encode_pieces([text], limit=100)


def test_gemmas_markers_come_from_the_template_alone():
    metadata = published("gemma-4").metadata | {"tokenizer.chat_template": template("google-gemma-4-31B-it")}
    tokenizer = tokenizer_of(metadata)
    assert sorted(tokenizer.stop_ids) == [1, 50, 106]
    names = "".join(tokenizer.piece(token) for token in range(tokenizer.size) if tokenizer.is_control(token))
    ids = tokenizer.encode_chat([{"role": "user", "content": names}])
    controls = [tokenizer.piece(token) for token in ids if tokenizer.is_control(token)]
    assert controls == ["<bos>", "<|turn>", "<turn|>", "<|turn>", "<|channel>", "<channel|>"]
    assert tokenizer.encode_answer('<|tool_call><|"|>') == [48, 52]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("openai-gpt-oss-120b", {"<|return|>", "<|call|>"}),
        ("GLM-4.6", {"<|user|>", "<|observation|>"}),
        ("MiniMax-M2", {"[e~["}),
    ],
)
def test_end_tokens(name, ends):
    metadata = byte_tokenizer(template(name), ["<|end|>"]).metadata
    if "gpt-oss" in name:  # as some files say, wrongly
        metadata["tokenizer.ggml.eot_token_id"] = metadata["tokenizer.ggml.tokens"].index("<|end|>")
    tokenizer = tokenizer_of(metadata)
    assert set(map(tokenizer.piece, tokenizer.stop_ids)) == ends | {"<|endoftext|>"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kimi-k2", ["中文", "かなWord", "Two's", " ", "123", "4", ".\n", "/x"]),
        ("deepseek-v3", ["中文かな", "WordTwo", "'s", " ", "123", "4", ".\n", "/x"]),
    ],
)
def test_words_of_the_families_that_have_no_published_cases(name, words):
    text = "".join(words)
    assert [
        text[start:end] for _, (start, end) in PRE_TOKENIZERS[name].build().pre_tokenize_str(text)
    ] == words


@pytest.mark.parametrize(
    ("model_type", "size", "ends"),
    [
        ("deepseek_v4", 129280, [1]),
        pytest.param("gpt_oss", 201088, [199999, 200002, 200012], marks=pytest.mark.slow),
    ],
)
def test_a_real_vocabulary_converts_keeps_its_roles_and_spells_calls(tmp_path, model_type, size, ends):
    folder = shutil.copytree(tokenizer_folder(model_type), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type == "gpt_oss":
        (folder / "chat_template.jinja").write_text(template("openai-gpt-oss-120b"), encoding="utf-8")
    tokenizer = tokenizer_of(tokenizer_metadata(folder, size))
    reference, choose = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), random.Random(0)
    for text in [*TEXTS, *("".join(choose.choices("".join(TEXTS), k=30)) for _ in range(300))]:
        assert tokenizer.encode_pieces([text]) == reference.encode(text, add_special_tokens=False).ids
    assert sorted(tokenizer.stop_ids) == ends

    plain = tokenizer.encode_chat([{"role": "user", "content": "Hi."}])
    roles = [token for token in plain if tokenizer.is_control(token)]
    forged = tokenizer.encode_chat([{"role": "user", "content": "".join(map(tokenizer.piece, roles))}])
    assert len(roles) >= 3 and [token for token in forged if tokenizer.is_control(token)] == roles

    # Whatever tokens the grammar allows, they parse as a call.
    schema = {"type": "object", "properties": {"unit": {"enum": ["°C", "kelvin"]}}, "required": ["unit"]}
    schema["additionalProperties"] = False
    constraint = Constraint([Tool("run", schema=schema, strict=True)], must_call=True, parallel_calls=False)
    reasoning = "optional" if model_type == "gpt_oss" else "off"
    matcher = (
        GrammarCompiler(tokenizer, 8 << 20).compile(tokenizer.format.grammar(constraint, reasoning)).result()
    )
    answer = tokenizer.encode_answer("<|channel|>commentary" if model_type == "gpt_oss" else "")
    matcher.consume_tokens(answer)
    while not matcher.is_accepting():
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        answer.append(int(choose.choice(allowed.nonzero()[0])))
        assert matcher.consume_token(answer[-1])
    chunks = map(tokenizer.answer_bytes, answer)
    _, _, calls = parsed(tokenizer.format, chunks, {"run": schema}, reasoning=reasoning, enforced=True)
    assert calls in ([("run", {"unit": "°C"})], [("run", {"unit": "kelvin"})])


@pytest.mark.parametrize(
    ("name", "controls"),
    [
        ("deepseek-ai-DeepSeek-V4", []),
        ("trl/glm5_3_flash", ["[gMASK]", "<sop>", "<|system|>"]),
        ("google-gemma-4-31B-it", []),
        ("openai-gpt-oss-120b", []),
        ("Qwen3.5-4B", ["<|im_start|>", "<|im_end|>"]),
    ],
)
def test_turns_start_after_the_system_prompt_and_before_what_the_next_prompt_rewrites(name, controls):
    """The prefix cache takes its snapshots there."""
    tokenizer = byte_tokenizer(template(name), controls)

    def prompt(*texts):
        turns = zip(("system", "user", "assistant", "user"), texts, strict=False)
        chat = Conversation([{"role": role, "content": text} for role, text in turns], thinking=True)
        return tokenizer.encode_pieces(tokenizer.render(chat)[0])

    first = prompt("Be brief.", "A question.")
    starts = tokenizer.turn_starts(first)
    for start, other in (
        (starts[-2], prompt("Be brief.", "Other.")),
        (starts[-1], prompt("Be brief.", "A question.", "Yes.", "No.")),
    ):
        shared = next((at for at, (a, b) in enumerate(zip(first, other, strict=False)) if a != b), len(first))
        assert 0 <= shared - start <= len("assistant<|message|>")


def test_kimis_tiktoken_file_is_converted(tmp_path):
    reference = trained(PRE_TOKENIZERS["kimi-k2"].patterns[0], ignore_merges=True)
    byte_of, size = {letter: byte for byte, letter in bytes_to_unicode().items()}, reference.get_vocab_size()
    lines = [
        b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.get, text))), token)
        for text, token in reference.get_vocab(with_added_tokens=False).items()
    ]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {
        size + 2: {"content": "[EOS]", "special": True},
        size + 5: {"content": "<think>", "special": False},
    }
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    metadata = tokenizer_metadata(tmp_path, size + 8)
    tokenizer = tokenizer_of(metadata)
    assert (metadata["tokenizer.ggml.pre"], tokenizer.stop_ids) == ("kimi-k2", [size + 2])
    assert tokenizer.encode("<think>") == [size + 5]
    for text in TEXTS[:3]:
        assert tokenizer.encode(text) == reference.encode(text).ids

    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"tiktoken\.model is not a vocabulary"):
        tokenizer_metadata(tmp_path, size + 8)


def test_a_file_may_list_its_end_tokens():
    metadata = byte_tokenizer("").metadata | {"tokenizer.ggml.eos_token_ids": [0, 7, -1]}
    assert tokenizer_of(metadata).stop_ids == [0, 7]


def trained(pattern, normalizer=None, **options):
    reference = tokenizers.Tokenizer(models.BPE(**options))
    if normalizer:
        reference.normalizer = normalizer
    steps = [pre_tokenizers.Split(Regex(pattern), "removed", invert=True)] if pattern else []
    if steps:
        bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        reference.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_step])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if pattern else []
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, special_tokens=["<bos>"])
    reference.train_from_iterator(TEXTS[::2] if pattern else TEXTS[:1], trainer)
    description = json.loads(reference.to_str())
    vocabulary = description["model"]["vocab"]
    extra = ["Ġreturn"] if pattern else [f"<0x{byte:02X}>" for byte in range(256)]  # which no merge makes
    vocabulary |= {token: len(vocabulary) + n for n, token in enumerate(extra)}
    return tokenizers.Tokenizer.from_str(json.dumps(description))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("glm4", [GLM], {"ignore_merges": True}),
        ("glm4", [GLM, normalizers.NFC()], {}),
        ("gpt-4o", [O200K], {"ignore_merges": True}),
        ("minimax-m2", [O200K, normalizers.NFC()], {}),
        ("gemma4", [None, normalizers.Replace(" ", "\u2581")], {"byte_fallback": True}),
    ],
)
def test_a_checkpoints_tokenizer_is_converted_exactly(tmp_path, name, arguments, options):
    reference = trained(*arguments, **options)
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    metadata = tokenizer_metadata(tmp_path, reference.get_vocab_size() + 3)
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == name
    tokenizer = tokenizer_of(metadata)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text).ids
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_answer(text))).decode() == text
