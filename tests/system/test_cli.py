import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from running import CPU_DEVICE, STRATA, read_rows, set_options, settings, started, strata, write_rows

from strata.pipeline import Config, Engine
from strata.tools import cli

MESSAGES = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
ROWS = [
    {"id": "[bold]long", "prompt": "one two", "max_tokens": 40, "ignore_eos": True},
    {"messages": MESSAGES},
    {"prompt": "one two", "raw": True, "temperature": 1, "seed": 7},
    {"prompt": [5, 6, 7]},
]


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("granitemoe")


@pytest.fixture(scope="module")
def options(model):
    return set_options(settings(model))


@pytest.fixture(scope="module")
def engine(model):
    with Engine(overrides=settings(model)) as engine:
        yield engine


@pytest.fixture(scope="module")
def job(model, tmp_path_factory):
    """The folder of a finished job on a `cpu` device, and what it wrote to standard error."""
    folder = tmp_path_factory.mktemp("job")
    write_rows(folder / "in.jsonl", ROWS)
    (folder / "job.toml").write_text('[job]\nprompts = "in.jsonl"\noutput = "out.jsonl"\nstate_hash = true')
    arguments = ["--config", folder / "job.toml", "--stats", "--report", folder / "report.json"]
    done = strata("run", *arguments, *set_options(settings(model, CPU_DEVICE)), cwd=folder.parent)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return folder, done.stderr


def test_help_imports_no_engine():
    code = "import sys, strata.tools.cli as cli; cli.build_app(None); "
    code += "print({'numpy', 'zmq', 'cupy', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_a_job_writes_each_kind_of_row(job, engine):
    by_id = {row["id"]: row for row in read_rows((job[0] / "out.jsonl").read_text())}
    rows = [by_id[row_id] for row_id in ("[bold]long", 2, 3, 4)]
    assert " ".join(rows[0]) == "id text tokens finish_reason usage lookups state_hash row_hash"
    assert rows[1]["text"] == engine.generate(MESSAGES).text
    assert rows[2]["tokens"] == engine.generate("one two", raw=True, temperature=1, seed=7).tokens
    assert (rows[2]["seed"], rows[3]["usage"]["prompt_tokens"]) == (7, 3)


def test_a_report_has_every_key_that_the_last_release_wrote(job):
    def keys(value, path=""):
        items = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(each, f"{path}.{name}") for name, each in items))

    old = json.loads((Path(__file__).parents[1] / "recorded/0.2.0/report.json").read_text())
    assert not keys(old) - keys(json.loads((job[0] / "report.json").read_text()))


def test_stats_and_the_report_count_the_same_lookups(job):
    folder, errors = job
    report = json.loads((folder / "report.json").read_text())
    statistics = report["statistics"]
    total = sum(sum(statistics[phase]["lookups"].values()) for phase in ("prompt", "decode"))
    assert total == sum(sum(tiers) for layer in statistics["by_expert"] for tiers in layer)
    assert (report["version"], report["config"]["device"][0]["expert_cache"]) == (1, "25%")
    assert report["hardware"]["physical_cores"] >= 1
    for label in (
        "tokens/s",
        "plan",
        "quantize",
        "jobs",
        "run",
        "fetch",
        "GPU wait",
        f"all {total:,} lookups",
    ):
        assert label in errors

    shown = strata("inspect", "lookups", "report.json", cwd=folder).stdout
    assert f"{total:,}" in shown and "At other cache sizes" in shown
    one_layer = strata("inspect", "lookups", "report.json", "--layer", 2, cwd=folder).stdout
    listed = [line.split()[0] for line in one_layer.splitlines()[3:] if line.strip()]
    assert listed == [str(expert) for expert in range(statistics["experts"])]


def test_inspect_hashes_finds_the_first_difference(job, tmp_path):
    original = job[0] / "out.jsonl"
    rows = sorted(read_rows(original.read_text()), key=lambda row: (row["id"] != "[bold]long", row["id"]))
    part, digest = next(iter(rows[0]["state_hash"].items()))
    listing = strata("inspect", "hashes", original, cwd=tmp_path).stdout
    assert "[bold]long" in listing and digest in listing

    def compare(rows):
        done = strata("inspect", "hashes", original, write_rows(tmp_path / "other", rows), cwd=tmp_path)
        return done.returncode, done.stdout

    assert compare(rows[::-1]) == (0, "the same: tokens of 4 rows, state hashes of 4\n")
    assert compare(rows[:3]) == (1, f"row 4: only in {original}\n")
    rows[0]["state_hash"][part] = "0"
    assert compare(rows) == (1, f"row [bold]long: state {part} differs: {digest} against 0\n")
    token, rows[0]["tokens"][5] = rows[0]["tokens"][5], -1
    assert compare(rows) == (1, f"row [bold]long: token 5 differs: {token} against -1\n")


def test_bad_rows_become_error_rows(options, tmp_path):
    good, too_long = json.dumps({"prompt": "hi"}), json.dumps({"id": "long", "prompt": [5] * 300})
    (tmp_path / "in").write_text("\n".join([good, "{oops", "", too_long, good]))
    done = strata("run", "--prompts", "in", *options, cwd=tmp_path)
    first, broken, long, last = read_rows(done.stdout)
    assert done.returncode == 1 and "2 done, 2 failed" in done.stderr
    assert first["tokens"] == last["tokens"]
    assert (broken["error"]["code"], broken["error"]["line"]) == ("invalid_json", 2)
    assert (long["id"], long["error"]["code"], long["error"]["line"]) == (
        "long",
        "context_length_exceeded",
        4,
    )


def test_a_full_disk_is_named(options, tmp_path):
    done = strata("run", "--prompt", "hi", "--output", "/dev/full", *options, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith("No space left on device\n")


def test_init_writes_a_config_that_answers(model, engine, tmp_path):
    assert strata("init", model, cwd=tmp_path).returncode == 0
    assert Config.load(tmp_path / "strata.toml").model.source == str(model)
    assert "--force" in strata("init", cwd=tmp_path).stderr
    arguments = ["run", "--prompt", "hi", "--set", "sampling.max_tokens=8", "--set", "device=[]"]
    answer = subprocess.check_output([STRATA, *arguments], cwd=tmp_path)
    assert answer.decode() == engine.generate("hi").text + "\n"


def test_the_chat_remembers_until_told_to_forget(options, engine, tmp_path):
    first = engine.generate("hi").text
    history = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": first}]
    second = engine.generate([*history, {"role": "user", "content": "more"}]).text
    typed = f"hi\n{'x' * 999}\nmore\n/new\nhi\n".encode()
    done = subprocess.run([STRATA, "run", *options], input=typed, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, f"{first}\n{second}\n{first}\n")
    assert b"model.context is 256" in done.stderr


def test_ctrl_c_stops_the_answer_but_not_the_chat(model, tmp_path):
    endless = settings(model, model__context=8192, sampling__max_tokens=8000, sampling__ignore_eos=True)
    with started([STRATA, "run", *set_options(endless)], tmp_path) as process:
        print("hi", file=process.stdin, flush=True)
        assert process.stdout.read(1)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate("x" * 9000 + "\n", timeout=60)
    assert process.returncode == 0
    assert "cut off" not in errors and "model.context is 8192" in errors


def test_score_prints_json(options, engine, tmp_path):
    text = "the router sends each token to the experts. " * 40
    (tmp_path / "text").write_text(text)
    expected = engine.score(text)
    assert expected.tokens > 256
    score = json.loads(strata("score", "text", *options, cwd=tmp_path).stdout)
    assert (score["tokens"], score["perplexity"]) == (expected.tokens, expected.perplexity)


def test_the_model_inspectors_are_mounted(model, tmp_path):
    assert "granitemoe" in strata("inspect", "model", model, cwd=tmp_path).stdout
    assert "<|im_start|>" in strata("inspect", "tokens", model, "hi", "--chat", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --config absent.toml", "absent.toml"),
        ("run --set cpu.thread=2", 'did you mean "cpu.threads"'),
        ("run --set threads", "KEY=VALUE"),
        ("run --prompt hi", "model.source"),
        ("run --prompt hi --prompts in", "only one"),
        ("run --prompts absent", "absent"),
        ("run --prompts in --output ./in", "prompts file itself"),
        ("run --prompts in --output old", "not empty"),
        ("run --prompts in --output absent/out", "absent/out"),
        ("run --prompts in --report absent/report", "absent/report"),
        ("run --prompts in --report in", "would replace"),
        ("run --prompts . --output out", "inside the folder"),
        ("run --prompts in --output .", "Is a directory"),
        ("run --prompts in --output new", "model.source"),
        ("run --prompts - --output new", "holds no prompts"),
        ("run --prompts in --actors 2", "--actors needs --ray"),
        ("run --output out", "--output needs"),
        ("run --prompt hi --set model.source=[red].gguf", "[red].gguf"),
        ("score absent", "absent"),
        ("inspect hashes in", "line 1"),
        ("inspect lookups in", "not a report"),
        ("inspect lookups old", "version 99"),
    ],
)
def test_bad_usage_is_one_line_and_harms_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    files = {"in": '{"prompt": "hi"}', "old": '{"version": 99}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["strata", *arguments.split()])
    with open(os.devnull) as nothing, pytest.raises(SystemExit) as end:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", nothing)
        cli.main()
    output, errors = capsys.readouterr()
    assert (end.value.code, output) == (2, "")
    (line,) = errors.splitlines()
    assert message in line
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
