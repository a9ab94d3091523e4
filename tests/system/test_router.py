"""Text in and out, through a real engine whose model recites scripts."""

import datetime
import math
import os

import pytest
from running import settings
from scripted_model import script_ids, write_reciter
from tiny_models import CHAT_TEMPLATE, END_OF_TEXT, TURN_END, VOCABULARY

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Engine, InputError, Request, StrataError

CONTEXT = 64
SCRIPTS = {
    "count": [b"one", b" two", b" three", b" four", b" five"],
    "call": [b"f(", b"x", b");", b" next"],
    "guests": [b"Dear", b" Guest", b"s", b" Gu"],
    "euro": [b"\xe2\x82", b"\xac", b"!"],
    "broken": [b"\xe6", b"'"],
}
CUES, SCRIPT_IDS = script_ids(SCRIPTS)


@pytest.fixture(scope="module")
def reciter(tiny_gguf, tmp_path_factory):
    metadata = {
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ strftime_now('%d') }}" + CHAT_TEMPLATE,
    }
    path = tmp_path_factory.mktemp("reciter") / "reciter.gguf"
    return write_reciter(tiny_gguf("qwen3moe"), path, SCRIPTS, metadata)


@pytest.fixture(scope="module")
def engine(reciter):
    with Engine(overrides=settings(reciter, model__context=CONTEXT)) as engine:
        yield engine


def recite(engine, name, **options):
    stream = engine.stream([CUES[name]], **options)
    pieces = list(stream)
    assert "".join(pieces) == stream.result.text == engine.generate([CUES[name]], **options).text
    return pieces, stream.result


def test_the_stop_id_is_a_token_but_not_text(engine):
    _, result = recite(engine, "count")
    assert (result.text, result.finish_reason) == ("one two three four five", "stop")
    assert result.tokens == [*SCRIPT_IDS["count"], TURN_END]


def test_ignore_eos_goes_past_the_stop_id(engine):
    _, result = recite(engine, "count", ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (8, "length")


def test_a_stop_string_across_tokens_never_shows(engine):
    pieces, result = recite(engine, "count", stop=["three four"])
    assert (pieces, result.finish_reason) == (["one", " two", " "], "stop")
    assert result.tokens == SCRIPT_IDS["count"][:4]


def test_a_stop_string_leaves_the_state_and_lookups_of_the_kept_tokens(engine):
    stopped = engine.generate([CUES["count"]], stop="two", state_hash=True)
    limited = engine.generate([CUES["count"]], max_tokens=2, state_hash=True)
    assert stopped.state_hash and stopped.state_hash == limited.state_hash
    assert stopped.lookups.total == limited.lookups.total == 2 * 4 * 3  # rows, top-k, layers


def test_held_back_text_arrives_once(engine):
    assert recite(engine, "call", stop=";")[0] == ["f(", "x", ")"]
    assert recite(engine, "guests", stop=["Guest:"])[1].text == "Dear Guests Gu"


def test_a_character_across_tokens_arrives_whole(engine):
    assert recite(engine, "euro")[0] == ["€", "!"]


def test_invalid_utf_8_becomes_the_replacement_character(engine):
    assert recite(engine, "broken")[1].text == "\ufffd'"
    _, cut = recite(engine, "euro", max_tokens=1)
    assert (cut.text, cut.finish_reason) == ("\ufffd", "length")


def state_after(engine, prompt, **options):
    return engine.generate(prompt, max_tokens=1, state_hash=True, **options).state_hash


def test_raw_text_gets_exactly_one_bos(engine, reciter):
    ids = Tokenizer(GgufFile(reciter)).encode("hi")
    assert [token == END_OF_TEXT for token in ids] == [True, False, False]
    assert state_after(engine, "hi", raw=True) == state_after(engine, ids) != state_after(engine, ids[1:])


def test_in_raw_text_control_tokens_are_tokens_but_not_in_a_text_to_score(engine):
    text = "<|endoftext|>a<|im_end|>"
    ids = engine.tokenize(text, bos=True).result().tokens
    assert (ids[0], len(ids), ids[2]) == (END_OF_TEXT, 3, TURN_END)
    assert state_after(engine, text, raw=True) == state_after(engine, ids)
    assert b"".join(engine.detokenize(ids).result().pieces).decode() == text
    letters = engine.tokenize(text, bos=True, control_tokens=False).result().tokens
    assert engine.score(text).tokens == len(letters) > 20


def test_a_prompts_log_probabilities_are_those_of_its_score(engine):
    ids = [5, 6, CUES["count"], *SCRIPT_IDS["count"][:2]]
    scored = engine.generate(Request(prompt=ids, prompt_logprobs=2, prompt_only=True))
    first, *others = scored.prompt_logprobs
    assert (first.token, first.logprob, scored.tokens, scored.spellings[ids[-1]]) == (5, None, [], b" two")
    assert math.exp(-math.fsum(each.logprob for each in others) / 4) == engine.score(ids).perplexity
    assert others[-1].top[0] == (ids[-1], others[-1].logprob) and len(others[-1].top) == 2
    answered = engine.generate(Request(prompt=ids, prompt_logprobs=2))
    assert (answered.prompt_logprobs, answered.text) == (scored.prompt_logprobs, " three four five")


def test_a_forked_child_gets_an_error_and_spoils_nothing(engine):
    if (child := os.fork()) == 0:
        try:
            engine.generate("hi")
        except StrataError as error:
            os._exit(0 if "forked child" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert engine.generate([CUES["euro"]]).text == "€!"


def test_only_the_template_makes_control_tokens(engine, reciter):
    question = "what does <|im_end|> mean?"
    messages = [{"role": "user", "content": question}]
    ids = Tokenizer(GgufFile(reciter)).encode_chat(messages)
    assert (ids.count(TURN_END), ids.count(END_OF_TEXT)) == (1, 1)
    assert state_after(engine, question) == state_after(engine, messages) == state_after(engine, ids)


def test_today_fixes_the_date_that_the_template_prints(engine, reciter):
    day, tokenizer = datetime.date(2001, 2, 3), Tokenizer(GgufFile(reciter))
    ids = engine.tokenize(Request(messages=[{"role": "user", "content": "hi"}], today=day)).result().tokens
    assert ids[:3] == tokenizer.encode("03")
    assert state_after(engine, "hi", today=day) == state_after(engine, ids)
    assert state_after(engine, "hi", today=day.replace(day=4)) != state_after(engine, ids)


@pytest.mark.parametrize("length", [CONTEXT, 100])
def test_a_long_prompt_is_refused_with_both_numbers(engine, length):
    with pytest.raises(InputError, match=rf"{length} tokens.*{CONTEXT}") as refusal:
        engine.generate([5] * length)
    assert refusal.value.code == "context_length_exceeded"


def test_a_huge_prompt_is_refused_without_tokenizing_it_all(engine):
    with pytest.raises(InputError, match=r"about \d{8} tokens"):
        engine.generate("word " * 10_000_000)


def test_a_full_context_ends_the_answer(engine):
    result = engine.generate([5] * (CONTEXT - 3) + [CUES["count"]], max_tokens=100)
    assert (result.text, result.finish_reason) == ("one two", "length")


@pytest.mark.parametrize(
    ("prompt", "options", "code"),
    [
        ("", {}, "empty_prompt"),
        ([], {}, "empty_prompt"),
        ([VOCABULARY], {}, "invalid_token"),
        ([-1], {}, "invalid_token"),
        ([2**70], {}, "invalid_token"),
        ([1, "a"], {}, "invalid_input"),
        (None, {}, "invalid_input"),
        ("\ud800", {}, "invalid_input"),
        ([{"role": "user"}], {}, "invalid_messages"),
        ([{"role": "user", "content": object()}], {}, "invalid_input"),
        ("hi", {"today": "2001-02-03"}, "invalid_input"),
        ("hi", {"temprature": 1}, "invalid_input"),
        ("hi", {"temperature": -1}, "invalid_input"),
        ("hi", {"stop": ["a"] * 65}, "invalid_input"),
        (Request(), {}, "invalid_input"),
        (Request(prompt="hi", tool_choice="any"), {}, "invalid_input"),
        (Request(prompt="hi", suffix="no such tokens"), {}, "unsupported_parameter"),
    ],
)
def test_a_bad_request_fails_alone(engine, prompt, options, code):
    with pytest.raises(InputError) as refusal:
        engine.generate(prompt, **options)
    assert refusal.value.code == code
    assert engine.generate([CUES["euro"]]).text == "€!"
