"""Jobs that are cut short, changed and edited. A script stands in for the engine."""

import json
import shutil

import pytest
from running import write_rows
from scripted_jobs import MODEL, echo, read_table, run_job

from strata.pipeline import Config, InputError, StrataError
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import open_job

ROWS = [{"id": f"r{number}", "prompt": f"questión {number}"} for number in range(12)]
FEW = ROWS[:4]


@pytest.fixture(autouse=True)
def quick_editor(monkeypatch):
    monkeypatch.setattr("strata.pipeline.batch.outputs.result_file._QUIET_S", 0)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(output, tmp_path):
    """Returns the prompts that the engine was asked."""

    def run(rows=None, script=echo, to=output, **dotted):
        prompts = tmp_path / "in.jsonl"
        if rows is not None:
            prompts.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
        run.summary, requests = run_job(prompts, to, script, **dotted)
        return [echo(request) for request in requests]

    return run


def ids_in(path):
    return sorted(str(row["id"]) for row in read_table(path))


def ids_of(rows):
    return sorted(row["id"] for row in rows)


def test_a_job_resumes_from_a_cut_anywhere_and_from_a_hole(run, output):
    run([FEW[0], FEW[1] | {"note": [-1.5e-30, None, True, "\x01"]}])
    whole = output.read_bytes()
    first = whole.index(b"\n")
    holes = [
        whole[:50] + bytes(first) + whole[first + 50 :],
        whole[:first] + bytes(999),
        whole[:-9] + bytes(3),
    ]
    for damaged in [whole[:end] for end in (1, *range(first, first + 100), len(whole) - 2)] + holes:
        output.write_bytes(damaged)
        run()
        assert output.read_bytes() == whole


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace('"text":"', '"checked": true, "text": "edited ').encode(),
    ],
)
def test_an_output_that_an_editor_saved_is_read_and_kept(run, output, save):
    run(FEW[:3])
    output.write_bytes(saved := save(output.read_text()))
    assert run(FEW) == [FEW[3]["prompt"]]
    assert output.read_bytes().startswith(saved) and ids_in(output) == ids_of(FEW)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda text: text.encode("utf-16"), "line 1 .* save it as UTF-8"),
        (lambda text: text.encode("cp1252").replace(b"r1", b"r\xe9"), "line 2"),
        (lambda text: text.replace("\n", "\r").encode(), "line 1 .* one row on each line"),
        (lambda text: text.replace("\n", "").encode(), "line 1"),
        (lambda text: text.replace(",", ",\n").encode(), "line 1"),
        (lambda text: (text + "my notes").encode(), "line 5"),
        (lambda text: text.rstrip().replace('"r3"', '"r"3"').encode(), "line 4"),
        (lambda text: (text + text).encode(), "has two results"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused_untouched(run, output, save, message):
    run(FEW)
    output.write_bytes(saved := save(output.read_text()))
    with pytest.raises(InputError, match=message):
        run(ROWS)
    assert output.read_bytes() == saved


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    path.rename(path.with_name("backup"))
    path.write_text(text)


@pytest.mark.parametrize("save", [in_place, by_rename, lambda path, _: path.unlink()])
@pytest.mark.parametrize("moment", [6, 11])
def test_rows_that_an_editor_loses_while_the_job_runs_are_done_again(run, output, save, moment):
    saves = [save]

    def script(request):
        if echo(request) == ROWS[moment]["prompt"] and saves:
            saves.pop()(output, "\n".join(output.read_text().split("\n")[:2]))
        return "ok"

    assert len(run(ROWS, script)) > len(ROWS)
    assert ids_in(output) == ids_of(ROWS) and run.summary.done == len(ROWS)


@pytest.mark.parametrize(("text", "message"), [("notes", "was changed while"), ("", "keeps changing")])
def test_a_job_fails_if_its_output_cannot_be_made_whole(run, output, text, message):
    def script(request):
        in_place(output, text)
        return "ok"

    with pytest.raises(StrataError, match=message) as failure:
        run(ROWS, script)
    assert not isinstance(failure.value, InputError) and output.read_text().startswith(text)


def test_the_input_may_be_saved_while_the_job_runs(run, output, tmp_path):
    run(ROWS, lambda _: str(write_rows(tmp_path / "in.jsonl", FEW[::-1])))
    assert ids_in(output) == ids_of(ROWS)


def test_only_rows_that_met_a_limit_run_again_when_it_grows(run, output):
    prompts = {"short": "a", "cut": "b" * 12, "full": "c" * 25, "too long": "d" * 30, "own": "e" * 12}
    rows = [
        {"id": key, "prompt": text, "max_tokens": 3 if key == "own" else None}
        for key, text in prompts.items()
    ]
    run(rows, sampling__max_tokens=10, model__context=30)
    assert (run.summary.done, run.summary.cut_off, run.summary.failed) == (4, 3, 1)
    assert run(sampling__max_tokens=40, model__context=30) == [prompts["cut"]]
    assert run(model__context=99) == [prompts["full"], prompts["too long"]]
    assert (run(), run.summary.done, run.summary.cut_off) == ([], 5, 1)
    assert {row["id"]: row["text"] for row in read_table(output)} == prompts | {"own": "eee"}


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (FEW, {"sampling__temperature": 1}, "sampling.temperature was 1.5 and is now 1.0"),
        (FEW, {"sampling__stop": ["x"], "model__kv": "int8"}, r'model.kv was .* is now \["x"\]'),
        (FEW, {"sampling__max_tokens": 2}, "too long, since sampling.max_tokens was not set and is now 2"),
        (FEW, {"job__template": "Say {{ prompt }}"}, 'job.template was "{{ prompt }}" and is now "Say'),
        (FEW, {"job__template": None}, "job.template was .* is now not set"),
        (FEW, {"job__schema": {"type": "string"}}, "job.schema was not set"),
        (FEW, {"job__system": "x" * 200, "job__thinking": False}, "job.system has changed; job.thinking"),
        ([FEW[0], FEW[1] | {"prompt": "other"}, *FEW[2:]], {}, r'id "r1" has changed \(line 2 of'),
        ([FEW[0] | {"max_tokens": 3}, *FEW[1:]], {}, 'id "r0" has changed'),
        (FEW[:3], {}, 'id "r3" is no longer in'),
        ([*FEW, FEW[1]], {}, 'id "r1" twice, on lines 2 and 5'),
    ],
)
def test_a_change_is_refused_and_harms_nothing(run, output, rows, changes, message):
    begun = {"sampling__temperature": 1.5, "job__template": "{{ prompt }}"}
    run(FEW, **begun)
    output.write_bytes(before := output.read_bytes() + b'{"id":"torn')
    with pytest.raises(InputError, match=message):
        run(rows, **begun | changes)
    assert output.read_bytes() == before


def test_a_schema_is_known_by_its_content(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "string"}')
    run(FEW[:1], job__schema=schema)
    assert len(run(FEW[:2], job__schema={"type": "string"})) == 1
    schema.write_text('{"type": "number"}')
    with pytest.raises(InputError, match=r"job\.schema was"):
        run(FEW, job__schema=schema)


def test_a_resume_keeps_the_settings_that_it_does_not_name(run, output, tmp_path):
    run(FEW[:1], sampling__temperature=0.5, sampling__max_tokens=20)
    config = Config.load(None, {"model.source": MODEL})
    with open_source(tmp_path / "in.jsonl") as source, open_job(config, source, output) as job:
        sampling = job.config.sampling
        assert (sampling.temperature, sampling.max_tokens, job.config.model.context) == (0.5, 20, "auto")


def test_an_automatic_context_may_shrink_between_runs_and_a_set_one_frees_the_rows(run, monkeypatch):
    run(FEW[:1])
    monkeypatch.setattr("scripted_jobs.AUTO_CONTEXT", 5)
    assert (len(run(FEW[:2])), run.summary.failed) == (1, 1)
    assert (len(run(model__context=1000)), run.summary.done) == (1, 2)


def test_a_model_is_known_by_its_bytes(run, tmp_path):
    run(FEW[:1])
    copy = shutil.copy(MODEL, tmp_path / "copy.gguf")
    assert len(run(FEW[:2], model__source=copy)) == 1
    with copy.open("r+b") as file:
        file.seek(MODEL.stat().st_size // 2)
        file.write(b"other")
    with pytest.raises(InputError, match=r"the model is not the .*model\.gguf"):
        run(FEW, model__source=copy)


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "version 99"), ("{", "is damaged")])
def test_a_damaged_state_is_named(run, tmp_path, text, message):
    run(FEW)
    (tmp_path / "out.jsonl.strata-job").write_text(text)
    with pytest.raises(InputError, match=message):
        run()


def test_rows_may_be_added_moved_mended_and_redone(run, output):
    too_long = {"id": 2, "prompt": "x" * 1000}
    run([FEW[0], "{oops", too_long, FEW[1], FEW[2]])
    results = {row["id"]: row for row in read_table(output)}
    assert (run.summary.done, run.summary.failed, len(results)) == (3, 2, 5)
    assert (results["row-2"]["error"]["line"], results[2]["error"]["line"]) == (2, 3)
    before = output.read_bytes()
    assert (run(), run.summary.earlier, output.read_bytes()) == ([], 5, before)

    write_rows(output, [row for row in results.values() if row["id"] != "r1"])
    run([FEW[3], FEW[2], FEW[1], FEW[0], too_long | {"prompt": "x"}])
    assert (run.summary.earlier, run.summary.done, ids_in(output)) == (2, 5, ["2", *ids_of(FEW)])


def test_the_lock_holds_under_another_name_and_after_a_repair(run, output, tmp_path):
    run(["{oops", FEW[0]])
    (tmp_path / "link").symlink_to(output)

    def second_job(_):
        with pytest.raises(InputError, match="another job is writing"):
            run(to=tmp_path / "link")
        return "ok"

    assert len(run(FEW, second_job)) == 3
    assert run(to=tmp_path / "link") == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.xlsx"])
def test_the_full_job_keeps_the_rows_of_a_trial(run, tmp_path, name):
    assert len(run(ROWS, to=tmp_path / name, job__limit=4)) == 4 and ids_in(tmp_path / name) == ids_of(FEW)
    assert len(run(to=tmp_path / name)) == 8
    assert run(to=tmp_path / name, job__limit=2) == [] and ids_in(tmp_path / name) == ids_of(ROWS)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_file_that_the_job_did_not_write_stays(run, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="remove it or name another file"):
        run(FEW, to=tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {name, "in.jsonl"}
    assert (tmp_path / name).read_text() == "mine"


def test_a_table_that_was_edited_is_never_replaced_and_costs_no_rows(run, tmp_path):
    table = tmp_path / "out.csv"
    run(FEW, to=table)
    with pytest.raises(StrataError, match="not as this job left it"):
        run(ROWS, lambda _: str(table.write_text("edited")), to=table)
    with pytest.raises(InputError, match="not as this job left it"):
        run(to=table)
    assert table.rename(tmp_path / "mine.csv").read_text() == "edited"
    assert run(to=table) == [] and ids_in(table) == ids_of(ROWS)


def test_deleting_a_table_allows_a_new_template_but_a_job_under_way_is_safe(run, tmp_path):
    table = tmp_path / "out.csv"
    run(ROWS, to=table, job__template="{{ prompt }}", job__limit=2)
    with pytest.raises(InputError, match=r"delete \S+out\.csv to start over"):
        run(to=table, job__template="Say {{ prompt }}")
    table.unlink()
    with pytest.raises(ZeroDivisionError):
        run(
            script=lambda request: str(1 // ("9" not in echo(request))),
            to=table,
            job__template="Say {{ prompt }}",
        )
    with pytest.raises(InputError, match=r"delete \S+out\.csv\.strata-rows to start over"):
        run(to=table, job__template="{{ prompt }}")
    assert 0 < len(run(to=table, job__template="Say {{ prompt }}")) < 6
