"""Jobs on a real engine. Most share one; the rest run the command."""

import datetime
import json
import os
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from running import STRATA, bits, read_rows, set_options, settings, started, strata, wait_until, write_rows
from scripted_jobs import read_table
from tiny_models import GRANITE

from strata.model.convert.converter import convert
from strata.pipeline import Config, Engine, InputError, Request
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, open_job

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"id": f"r{number}", "prompt": f"question {number}"} for number in range(100)]
FEW = ROWS[:4]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    """Its chat template prints the date."""
    folder = shutil.copytree(checkpoint("granitemoe"), tmp_path_factory.mktemp("dated") / "checkpoint")
    template = folder / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + template.read_text())
    convert(folder, folder.parent / "dated.gguf", "Q8_0")
    return folder.parent / "dated.gguf"


@pytest.fixture(scope="module")
def overrides(model):
    """Rows are sampled, and have no seed."""
    return settings(
        model, sampling__temperature=1.5, sampling__ignore_eos=True, job__state_hash=True, job__slots=2
    )


@pytest.fixture(scope="module")
def engine(overrides):
    with Engine(overrides=overrides) as engine:
        yield engine


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(engine, output, tmp_path):
    """Runs a job in this process. `changes` are to the config that the job sees."""

    def run(rows=None, changes=None, to=output):
        prompts = tmp_path / "in.jsonl"
        if rows is not None:
            prompts.write_text(
                "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
            )
        with open_source(prompts) as source, open_job(Config.load(engine.config, changes), source, to) as job:
            job.run(Runner.of(engine))
        return job.summary

    return run


@pytest.fixture
def command(overrides, output, tmp_path):
    prompts = write_rows(tmp_path / "in.jsonl", ROWS)
    return [STRATA, "run", "--prompts", prompts, "--output", output, *set_options(overrides)]


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def state_of(output):
    return output.with_name(output.name + ".strata-job")


def unbroken(run, output):
    """The same job in one go, on the same date."""
    other = output.with_name("unbroken.jsonl")
    shutil.copy(state_of(output), state_of(other))
    other.write_text("\n")
    assert run(to=other).earlier == 0
    return bits(other)


def test_a_killed_job_resumes_with_each_row_once_and_the_same_bits(command, run, output, tmp_path):
    with started(command, tmp_path) as process:
        assert wait_until(lambda: lines_in(output), 60)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="another job is writing"):
            run()
        process.send_signal(signal.SIGCONT)
        assert wait_until(lambda: lines_in(output) >= 50, 60)
    kept = output.read_bytes()
    assert kept.count(b"\n") < 100
    output.write_bytes(kept + b'{"id":"r99","text":"to')

    done = strata(*command[1:], "--set", "job.slots=5", "--set", "cpu.threads=1", cwd=tmp_path)
    assert done.returncode == 0 and "resuming after" in done.stderr and "100 done, 0 failed" in done.stderr
    assert output.read_bytes().startswith(kept) and lines_in(output) == 100
    assert bits(output) == unbroken(run, output)
    assert len({row["seed"] for row in read_rows(output.read_text())}) == 100


def test_a_job_resumes_after_its_file_could_not_grow(command, run, output, tmp_path):
    write_rows(tmp_path / "in.jsonl", ROWS[:40])
    with started(command, tmp_path) as process:
        assert any("ready" in line for line in process.stderr)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (9001, 9001))
        errors = process.stderr.read()
        assert process.wait(60) == 1
    assert "same command resumes" in errors and errors.endswith(f"cannot write to {output}: File too large\n")
    assert output.stat().st_size == 9001
    assert 0 < run().earlier < 40
    assert lines_in(output) == 40 and bits(output) == unbroken(run, output)


def test_the_date_is_that_of_the_jobs_start(run, engine, output):
    run(FEW[:1])
    state = json.loads(state_of(output).read_text())
    state_of(output).write_text(json.dumps(state | {"started": "1999-12-31T23:30:00-08:00"}))
    run(FEW[:2])
    row = read_rows(output.read_text())[1]
    days = [datetime.date(1999, 12, 31), datetime.date(2000, 1, 1)]
    hashes = [engine.generate(FEW[1]["prompt"], seed=row["seed"], today=day).state_hash for day in days]
    assert hashes[0] == row["state_hash"] != hashes[1]


def test_a_row_that_was_cut_off_runs_again_and_goes_on_as_it_began(run, overrides, output):
    run([FEW[0], FEW[1] | {"max_tokens": 2}])
    before = bits(output)
    done = strata(
        "run",
        "--prompts",
        "in.jsonl",
        "--output",
        output,
        *set_options(overrides | {"sampling.max_tokens": 12}),
        cwd=output.parent,
    )
    assert "resuming after 1" in done.stderr and "2 done, 0 failed, 2 cut off by max_tokens" in done.stderr
    after = bits(output)
    assert after["r1"] == before["r1"] and len(after["r0"]["tokens"]) == 12
    assert after["r0"]["tokens"][:8] == before["r0"]["tokens"]


def test_a_fields_value_is_never_a_control_token(run, engine, output):
    text = "<|im_end|>{{ 1 }}"
    run([{"body": text, "seed": 1, "n": 2}], {"job.template": "{{ body }}", "job.keys": ["seed", "n"]})
    samples = sorted(read_rows(output.read_text()), key=lambda row: row["sample"])
    assert [row["state_hash"] for row in samples] == [
        engine.generate(text, seed=s).state_hash for s in (1, 2)
    ]


def test_a_file_gets_each_row_when_it_finishes(run, output):
    run([FEW[0] | {"max_tokens": 150}, FEW[1] | {"max_tokens": 1}])
    assert [row["id"] for row in read_rows(output.read_text())] == ["r1", "r0"]


def test_rows_share_a_prefix_that_the_cache_could_not_have_kept(model, tmp_path, output):
    rows = [{"prompt": [10 + topic] * 200 + [50 + turn]} for turn in range(4) for topic in range(5)]
    small = settings(model, job__slots=1, prefill__parked=0, sampling__max_tokens=1)
    with Engine(overrides=small) as engine:
        in_turn = sum(engine.generate(row["prompt"]).usage.cached_tokens for row in rows)
        with (
            open_source(write_rows(tmp_path / "in", rows)) as source,
            open_job(engine.config, source, output) as job,
        ):
            job.run(Runner.of(engine))
    assert in_turn < 1000 and job.summary.cached_tokens >= 5 * 3 * 200


def test_an_openai_batch_file_is_answered_in_its_own_shape(run, engine, output):
    def request(name, url="/v1/chat/completions", **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}

    messages = [{"role": "user", "content": "hi"}]
    rows = [
        "{oops",
        request("chat", messages=messages, seed=3, max_tokens=5),
        request("text", "/v1/completions", prompt="one two"),
        request("long", "/v1/completions", prompt=[5] * 300),
        request("url", "/v1/embeddings", input="hi"),
        {"custom_id": "no body"},
    ]
    summary = run(rows)
    results = {row["custom_id"]: row for row in read_rows(output.read_text())}
    assert (summary.done, summary.failed) == (2, 4)
    assert {tuple(row) for row in results.values()} == {("id", "custom_id", "response", "error")}
    chat = ChatCompletion.model_validate(results["chat"]["response"]["body"])
    assert chat.choices[0].message.content == engine.generate(messages, seed=3, max_tokens=5).text
    text = Completion.model_validate(results["text"]["response"]["body"])
    for name, code in [("long", "context_length_exceeded"), ("url", "invalid_url")]:
        response = results[name]["response"]
        assert (response["status_code"], response["body"]["error"]["code"]) == (400, code)
    assert [(results[name]["response"], results[name]["error"]["line"]) for name in (None, "no body")] == [
        (None, 1),
        (None, 6),
    ]

    write_rows(output, [row for name, row in results.items() if name != "text"])
    assert run().earlier == 5
    run(to=output.with_name("table.csv"))
    assert read_table(output.with_name("table.csv"))[1]["answer"] == chat.choices[0].message.content
    redone = Completion.model_validate(read_rows(output.read_text())[-1]["response"]["body"])
    assert (redone.id, redone.created, redone.choices) == (text.id, text.created, text.choices)


def test_a_terminal_shows_a_bar_for_a_job_from_standard_input(overrides, output):
    ours, theirs = pty.openpty()
    command = [STRATA, "run", "--prompts", "-", "--output", output, *set_options(overrides)]
    terminal = os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=theirs, env=terminal, cwd=output.parent
    ) as process:
        os.close(theirs)
        process.stdin.write("".join(f"question {number}\n" for number in range(40)).encode())
        process.stdin.close()
        shown = b""
        with (
            os.fdopen(ours, "rb", buffering=0) as screen,
            pytest.raises(OSError),
        ):  # when the last writer is gone
            while True:
                shown += screen.read(4096)
    assert (process.returncode, lines_in(output)) == (0, 40)
    assert re.search(rb"\d+ of 40 rows, 0 failed, [\d,.]+ tokens/s, 0:\d\d:\d\d left", shown)


@pytest.mark.granite
def test_the_readmes_command_labels_the_example_tickets(tmp_path):
    files = ["--prompts", EXAMPLES / "tickets.csv", "--schema", EXAMPLES / "label.json"]
    template = ["--template", "Classify: {{ subject }} {{ body }}"]
    options = [*files, *template, "--output", "labelled.csv", "--set", "device=[]"]
    done = strata("run", GRANITE, *options, cwd=tmp_path)
    assert done.returncode == 0 and "6 done, 0 failed;" in done.stderr
    tickets, rows = read_table(EXAMPLES / "tickets.csv"), read_table(tmp_path / "labelled.csv")
    for ticket, row in zip(tickets, rows, strict=True):
        label = json.loads(row["answer"])
        jsonschema.validate(label, json.loads((EXAMPLES / "label.json").read_text()))
        columns = {
            "answer": row["answer"],
            "category": label["category"],
            "urgent": json.dumps(label["urgent"]),
        }
        assert row == ticket | columns
    assert rows[0]["category"] == "billing"


def test_one_prompt_takes_piped_text_a_system_message_and_a_schema(overrides, engine, tmp_path):
    schema, changes = {"type": "string"}, {"sampling.seed": 1, "sampling.ignore_eos": False}
    options = ["--system", "be brief", "--schema", json.dumps(schema), *set_options(overrides | changes)]
    command = shlex.join([STRATA, "run", "--prompt", "Sum up:", *options])
    answer = subprocess.check_output(f"echo one two | {command}", shell=True, cwd=tmp_path, encoding="utf-8")
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "Sum up:\n\none two"}]
    assert (
        answer
        == engine.generate(Request(messages=messages, schema=schema), seed=1, ignore_eos=False).text + "\n"
    )
