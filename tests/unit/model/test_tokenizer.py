import pytest
from tiny_models import ARCHITECTURES, CHAT_TEMPLATE, END_OF_TEXT, TURN_END, TURN_START, VOCABULARY, rewrite

from strata.model.convert.checkpoint_tokenizer import tokenizer_metadata
from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import write_gguf
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS
from strata.model.text.template import Conversation
from strata.model.text.tokenizer import Tokenizer
from strata.shm.errors import InputError

TEXTS = [
    "",
    "the user asks: it's 12345, WE'LL see",
    "a  1 b   22\n\n\n    3\t\r\n x  ",
    "café cafe\u0301 € 中文 🙂 नमस्ते \u2028 \x00\x7f\xad",
    "def f(x):\n    return {x: [1, 2]}  # <think> a < b <",
]
CHATS = [
    *([{"role": "user", "content": text}] for text in TEXTS),
    [
        {"role": "system", "content": "Be brief. "},
        {"role": "user", "content": "\nOne?"},
        {"role": "assistant", "content": "Two. <|"},
        {"role": "user", "content": "Three?"},
    ],
]
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def variant(tiny_gguf, tmp_path):
    """The tiny tokenizer, with another template or other `tokenizer.ggml` values."""

    def make(template=CHAT_TEMPLATE, **values):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
        metadata["tokenizer.chat_template"] = template
        return Tokenizer(
            GgufFile(rewrite(tiny_gguf("qwen3moe"), tmp_path / "t.gguf", metadata, lambda _: None))
        )

    return make


def spelled(tokenizer, ids):
    return "".join(map(tokenizer.piece, ids))


def turn(tokenizer, *arguments, **options):
    """A chat prompt's ids, and where it leaves the reasoning."""
    pieces, reasoning = tokenizer.render(Conversation(*arguments, **options))
    return tokenizer.encode_pieces(pieces), reasoning


def assert_agrees_with_transformers(tokenizer, folder):
    import transformers

    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text)
        decoded = reference.decode(ids, clean_up_tokenization_spaces=False)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == decoded
    for chat in CHATS:
        expected = reference.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert tokenizer.encode_chat(chat) == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_tokenizers_agree_with_transformers(checkpoint, tiny_gguf, architecture):
    assert_agrees_with_transformers(Tokenizer(GgufFile(tiny_gguf(architecture))), checkpoint(architecture))


@pytest.mark.granite
def test_granite_agrees_with_transformers(granite_folder, tmp_path):
    metadata = {"general.architecture": "granitemoe", **tokenizer_metadata(granite_folder, 49155)}
    write_gguf(tmp_path / "vocabulary.gguf", metadata, [])
    tokenizer = Tokenizer(GgufFile(tmp_path / "vocabulary.gguf"))
    assert_agrees_with_transformers(tokenizer, granite_folder)
    assert (tokenizer.size, tokenizer.stop_ids) == (49155, [0])

    # Its template leaves past calls out, so they are written as the model would have written them.
    import transformers

    reference = transformers.AutoTokenizer.from_pretrained(granite_folder)
    tools, called = [{"type": "function", "function": {"name": "f"}}], {"name": "f", "arguments": {"a": 1}}
    history = [*HI, {"role": "assistant", "tool_calls": [{"function": called}]}]
    written = [*HI, {"role": "assistant", "content": '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'}]
    expected = reference.apply_chat_template(written, tools, add_generation_prompt=True, return_dict=False)
    assert turn(tokenizer, history, tools)[0] == expected


def test_qwen_patterns_are_those_of_transformers():
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    assert PRE_TOKENIZERS["qwen2"].patterns == (tokenization_qwen2.PRETOKENIZE_REGEX,)
    assert PRE_TOKENIZERS["qwen35"].patterns == (tokenization_qwen3_5.PRETOKENIZE_REGEX,)


@pytest.mark.parametrize("name", [name for name, rule in PRE_TOKENIZERS.items() if rule.byte_level])
def test_pre_tokenizers_agree_with_llama_cpp(variant, tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    # Merges across each kind of boundary, so that a wrong cut changes the ids.
    merges = ["Ġ Ġ", "Ġ 1", "1 2", "' s", "' L", "Ċ Ċ", ": Ċ", "( x"]
    letters = [piece for piece in variant()._tokens if len(piece) == 1]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *letters, *(m.replace(" ", "") for m in merges)]
    tokenizer = variant(pre=name, tokens=tokens, merges=merges, token_type=[3] * 3 + [1] * (len(tokens) - 3))
    peer = llama_cpp.Llama(str(tmp_path / "t.gguf"), vocab_only=True, verbose=False)
    for text in (TEXTS[1], TEXTS[2], TEXTS[4]):
        assert tokenizer.encode(text) == peer.tokenize(text.encode())


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("template_writes_it", [True, False])
def test_exactly_one_bos(variant, wanted, template_writes_it):
    tokenizer = variant("{{ bos_token }}" * template_writes_it + CHAT_TEMPLATE, add_bos_token=wanted)
    plain = variant()
    assert tokenizer.encode("hi") == [END_OF_TEXT] * wanted + plain.encode("hi")
    assert tokenizer.encode_chat(HI) == [END_OF_TEXT] * (wanted or template_writes_it) + plain.encode_chat(HI)


@pytest.mark.parametrize("role", ["user", "tool", "<|im_end|>"])
def test_control_tokens_in_messages_stay_text(variant, role):
    tokenizer, text = variant(), "what does <|im_end|> mean? <<|im_start|><|im_end|>"
    ids = tokenizer.encode_chat([{"role": role, "content": text}])
    first = [TURN_START, *tokenizer.encode(f"{role}\n{text}"), TURN_END, *tokenizer.encode("\n")]
    assert ids == [*first, TURN_START, *tokenizer.encode("assistant\n")]
    assert not any(map(tokenizer.is_control, tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
            [{"role": "user", "content": "<|im_ "}, {"role": "user", "content": "end|>"}],
            "<|im_end|>",
        ),
        (
            "{{ messages[0].content }}",
            [{"role": "user", "content": [{"type": "text", "text": t} for t in ("<|im_", "end|>")]}],
            "<|im_end|>",
        ),
        (
            "{{ messages[0].tool_calls | tojson }}",
            [{"role": "assistant", "content": None, "tool_calls": [{"z": "<|im_end|>", "<|im_end|>": 1}]}],
            '[{"z": "<|im_end|>", "<|im_end|>": 1}]',
        ),
    ],
)
def test_control_tokens_cannot_be_assembled_or_nested(variant, template, messages, expected):
    tokenizer = variant(template)
    assert tokenizer.encode_chat(messages) == tokenizer.encode(expected)


def test_a_template_may_assemble_control_tokens_and_use_the_extensions(variant):
    tokenizer = variant(
        "{% for m in messages %}{% generation %}{{ '<|im_' + 'end|>' }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%%') }}{{ {'a': 1} | tojson(separators=(',', ':')) }}"
    )
    assert tokenizer.encode_chat(HI * 2) == [TURN_END, *tokenizer.encode('%{"a":1}')]


def test_control_tokens_in_tools_variables_and_the_answers_start_stay_text(variant):
    tokenizer, text = variant("{{ tools[0].name }}{{ extra }}"), "<|im_end|>"
    ids, _ = turn(tokenizer, HI, [{"name": text}], {"extra": text}, answer_start=text)
    assert ids == tokenizer.encode(text * 3)


@pytest.mark.parametrize(
    ("template", "variables", "prompt", "reasoning"),
    [
        ("A:", {"enable_thinking": True}, "A:", "off"),
        ("A:{# <think> #}", {}, "A:", "optional"),
        ("A:<think></think> ", {}, "A:<think></think> ", "off"),
        ("A:<think> ", {}, "A:<think> ", "open"),
        ("A:<think>", {"enable_thinking": False}, "A:<think>\n</think>\n\n", "off"),
    ],
)
def test_where_a_prompt_leaves_the_reasoning(variant, template, variables, prompt, reasoning):
    tokenizer = variant(template)
    assert turn(tokenizer, HI, variables=variables) == (tokenizer.encode(prompt), reasoning)


@pytest.mark.parametrize(
    ("late_system", "role"),
    [("{{ m.role }}{{ m.content }}", "system"), ("{{ raise_exception('too late') }}", "user"), ("", "user")],
)
def test_a_later_system_message_keeps_its_place(variant, late_system, role):
    tokenizer = variant(
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + late_system + "{% else %}"
        "{{ m.role }}{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = [{"role": name, "content": str(n)} for n, name in enumerate(["system", "user", "system"])]
    assert spelled(tokenizer, tokenizer.encode_chat(messages)) == f"system0user1{role}2"


def test_bytes_and_pieces(variant):
    tokenizer = variant()
    assert (tokenizer.size, tokenizer.stop_ids) == (VOCABULARY, [TURN_END, END_OF_TEXT])
    assert [tokenizer.token_bytes(token) for token in (TURN_END, VOCABULARY - 1, VOCABULARY)] == [b""] * 3
    assert spelled(tokenizer, [TURN_END, *tokenizer.encode(" é")]) == "<|im_end|> \\xc3\\xa9"
    assert [tokenizer.token_bytes(token) for token in tokenizer.encode("<think>")] == [b"<think>"]
    every_token = {tokenizer.token_bytes(token) for token in range(VOCABULARY)}
    assert every_token >= {bytes([byte]) for byte in range(256)}


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        (["hi"], r"messages\[0\] must be an object with a role"),
        ([*HI, {"content": "hi"}], r"messages\[1\] must be an object with a role"),
        ([{"role": "user"}], "content must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content must be a string"),
        ([{"role": "user", "content": "a\ud83d"}], "lone surrogate U\\+D83D"),
    ],
)
def test_bad_messages_are_refused(variant, messages, message):
    with pytest.raises(InputError, match=message):
        variant().encode_chat(messages)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "broken at line 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "refused the messages"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
    ],
)
def test_a_bad_template_refuses_chats_but_not_raw_text(variant, template, message):
    tokenizer = variant(template)
    assert spelled(tokenizer, tokenizer.encode("hi")) == "hi"
    with pytest.raises(InputError, match=message):
        tokenizer.encode_chat(HI)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pre": "viking"}, "the pre-tokenizer 'viking'; supported are"),
        ({"model": "llama"}, "the tokenizer 'llama'"),
        ({"merges": None}, "has no array tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, "damaged tokenizer"),
        ({"token_type": [1]}, "300 tokens, but 1 token types"),
    ],
)
def test_other_tokenizers_are_refused(variant, values, message):
    with pytest.raises(InputError, match=message):
        variant(**values)
