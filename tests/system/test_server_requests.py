"""What the server makes of a request's parameters, and how it refuses a bad request."""

import functools
import json
import math
import re
import statistics

import numpy as np
import pytest
from running import settings
from serving import CHAT, COMPLETIONS, ENDLESS, HI, MESSAGES, OPENAI_TOOLS, RESPONSES, serving, user

MAX_BODY = 1 << 20
IMAGE = user([{"type": "image_url", "image_url": {"url": "data:,"}}])


@pytest.fixture(scope="module")
def server(tiny_gguf):
    overrides = settings(tiny_gguf("granitemoe"), model__context=8192, job__slots=4, prefill__chunk=16)
    with serving(overrides, max_body_bytes=MAX_BODY) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, b"{oops", "not JSON"),
        (CHAT, b'{"messages": "\xff"}', "not JSON"),
        (CHAT, b"[]", "JSON object"),
        (CHAT, b"[" * 100_000, "not JSON"),
        (CHAT, b'{"metadata": ' + b"[" * 200 + b"]" * 200 + b"}", "100 levels"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "pilot", "content": "hi"}]}, r"messages\[0\].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, b"[" + b"0," * 500_000 + b"0]", "500000 JSON values"),
        (CHAT, HI | {"n": 1000}, "n: .*256"),
        (CHAT, HI | {"grammar": "root ::= [a-z]"}, "grammar"),
        (CHAT, HI | {"mirostat": 2}, "mirostat other than 0"),
        (CHAT, HI | {"temperature": -1}, "temperature"),
        (CHAT, HI | {"max_tokens": 10**30}, "max_tokens"),
        (CHAT, HI | {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, HI | {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, HI | {"logit_bias": {"300": 1}}, "outside the vocabulary"),
        (CHAT, HI | {"stop": ["a"] * 65}, "64 stop strings"),
        (CHAT, HI | {"chat_template_kwargs": {"messages": []}}, "cannot be set"),
        (CHAT, HI | {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, ENDLESS | {"response_format": {"type": "json_object"}}, "ignore_eos"),
        (CHAT, HI | {"tools": OPENAI_TOOLS}, "no known form of tool call"),
        (CHAT, HI | {"tools": OPENAI_TOOLS * 2}, "two tools"),
        (CHAT, HI | {"tool_choice": "required"}, "no tools"),
        (CHAT, HI | {"tool_choice": OPENAI_TOOLS[0]}, "not in tools"),
        (COMPLETIONS, {"prompt": "hi", "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": "hi", "suffix": "!"}, "suffix"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 200}, "limit is 256"),
        (COMPLETIONS, {"prompt": ["a", [9999]]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": user("hi")}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (MESSAGES, {"messages": user("hi")}, "max_tokens is required"),
        (MESSAGES, HI | {"messages": user([{"type": "image"}])}, "image"),
        (MESSAGES, HI | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        (MESSAGES, HI | {"container": "c"}, "container"),
        (RESPONSES, {}, "input"),
        (RESPONSES, {"input": "hi", "background": True}, "background"),
        (RESPONSES, {"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        (RESPONSES, {"input": "hi", "previous_response_id": "resp_0"}, "not found"),
        (RESPONSES, {"input": "hi", "tool_choice": {"type": "web_search"}}, "web_search"),
        (COMPLETIONS, {"prompt": "x" * 8000, "n": 64, "echo": True, "logprobs": 20}, "log-probabilities"),
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": "x" * 600_000, "with_pieces": True}, "up to 524288 bytes"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_its_cause(server, path, body, words):
    status, reply = server.fetch(path, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(words, reply["error"]["message"])


def test_parameters_that_change_nothing_are_accepted(server, capsys):
    extra = {"n": 1, "user": "u", "store": False, "tools": None, "audio": None, "model": "gpt", "mirostat": 0}
    extra |= {"top_k": -1, "seed": -1, "cache_prompt": True, "reasoning_effort": "high", "newer_field": {}}
    with_bom = b"\xef\xbb\xbf" + json.dumps(HI | extra).encode()
    plain, *others = (server.fetch(CHAT, body)[1]["choices"] for body in (HI, HI | extra, with_bom))
    assert others == [plain, plain]
    assert re.findall(r"unknown parameter (.*)", capsys.readouterr().err) == ["'newer_field'"]


def test_llama_servers_and_vllms_values(server):
    def complete(**options):
        return server.fetch(COMPLETIONS, {"prompt": [*range(3, 200)], "ignore_eos": True} | options)[1]

    penalized = complete(repeat_penalty=50)["choices"]
    assert penalized == complete(repetition_penalty=50)["choices"] != complete()["choices"]
    assert complete(seed=-1, temperature=1)["seed"] != complete(seed=-1, temperature=1)["seed"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_samples_has_the_bits_of_a_lone_request_with_its_seed(server, stream):
    question = user(f"Say something, {stream}. " * 20)
    options = {"temperature": 1, "max_tokens": 6, "logprobs": True}
    before = server.engine.statistics().prompt.rows
    reply = server.chat(question, stream, n=3, **options)
    assert server.engine.statistics().prompt.rows - before < 1.5 * reply.usage.prompt_tokens
    assert len({choice.message.content for choice in reply.choices}) == 3
    seed = reply.seed
    lone = [server.chat(question, False, seed=seed + index, **options) for index in range(3)]
    for choice, alone in zip(reply.choices, lone, strict=True):
        assert choice.message.content == alone.choices[0].message.content
        assert choice.logprobs.content == alone.choices[0].logprobs.content
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in lone)
    assert reply.usage.prompt_tokens == lone[0].usage.prompt_tokens


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_reported_seed_repeats_the_answer(server, path):
    body = {"temperature": 1} | (HI if path == MESSAGES else {"input": "hi", "max_output_tokens": 4})
    first = server.fetch(path, body)[1]
    again = server.fetch(path, body | {"seed": first["seed"]})[1]
    blocks = [each.get("content") or each["output"][0]["content"] for each in (first, again)]
    assert blocks[0] == blocks[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_list_of_prompts_gives_their_choices_in_order(server):
    def texts(prompt, **options):
        reply = server.openai.completions.create(model="any", prompt=prompt, temperature=1, seed=7, **options)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    assert texts(["one", "two"], n=2) == texts("one", n=2) + texts("two", n=2)
    assert texts([[5, 6], [7]]) == texts([5, 6]) + texts([7])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_echo_agrees_with_score(server):
    text = "Grüße from the harness, twice over."
    tokens = server.fetch("/tokenize", {"prompt": text})[1]["tokens"]
    create = functools.partial(server.lenient_openai.completions.create, model="any", echo=True)
    (choice,) = create(prompt=text, max_tokens=0, logprobs=0).choices
    first, *logprobs = choice.logprobs.token_logprobs
    assert (choice.text, first, len(logprobs)) == (text, None, len(tokens) - 1)
    assert math.exp(-statistics.fmean(logprobs)) == pytest.approx(server.engine.score(text).perplexity, 1e-9)

    options = {"prompt": [tokens], "max_tokens": 1, "logprobs": 1}  # as lm-evaluation-harness asks
    (choice,) = create(**options).choices
    assert choice.logprobs.token_logprobs[1:-1] == logprobs and choice.text.startswith(text)
    logits = server.engine.logits(tokens).astype(float)
    best = logits.max(1) - np.logaddexp.reduce(logits, 1)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(best, abs=1e-4)

    chunks = [chunk.choices[0] for chunk in create(stream=True, **options)]
    streamed = [value for chunk in chunks if chunk.logprobs for value in chunk.logprobs.token_logprobs]
    assert (streamed, "".join(chunk.text for chunk in chunks)) == (
        choice.logprobs.token_logprobs,
        choice.text,
    )
    assert (
        create(prompt=tokens, max_tokens=1).choices[0].text
        == create(prompt=text, max_tokens=1).choices[0].text
    )


def test_tokenize_and_detokenize(server):
    text = "5 €<|im_end|>"
    tokens = server.fetch("/tokenize", {"content": text})[1]["tokens"]
    assert server.fetch("/detokenize", {"tokens": tokens})[1] == {"content": text, "prompt": text}
    pieces = server.fetch("/tokenize", {"content": text, "with_pieces": True})[1]["tokens"]
    assert pieces[-1] == {"id": tokens[-1], "piece": "<|im_end|>"} and pieces[-2]["piece"] == [0xAC]
    assert server.fetch("/tokenize", {"content": text, "parse_special": False})[1]["count"] > len(tokens)
    assert server.fetch("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    counted = server.fetch("/tokenize", {"messages": user("hi")})[1]["count"]
    assert counted == server.fetch(CHAT, HI)[1]["usage"]["prompt_tokens"]


def test_a_large_body_gets_413_with_or_without_its_length(server):
    for body in (b" " * (MAX_BODY + 1), iter([b" " * MAX_BODY, b" "])):
        status, reply = server.fetch(MESSAGES, body)
        assert (status, reply["error"]["type"]) == (413, "request_too_large")


def test_other_paths_and_methods_get_json_errors(server):
    assert [server.fetch(path)[0] for path in ("/v1/embeddings", CHAT)] == [404, 405]
    assert server.fetch(MESSAGES)[1]["type"] == "error"
