"""From records to requests, and from results to tables. A script stands in for the engine."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pandas
import pyarrow.parquet
import pytest
from scripted_jobs import echo, read_table, run_job, write_table

from strata.model.text.chat import ToolCall
from strata.pipeline import Config, InputError

TICKETS = [
    ("ID", "Subject", "Price (EUR)", "opened", "text"),
    (7, "Café, closed", 12.0, date(2024, 2, 1), 'Say "hi"\ntwice'),
    (3, "{{ 7 * 7 }}", 1.5, date(2024, 3, 1), None),
]
TEMPLATE = "{{ subject }}|{{ price_eur }}|{{ opened }}|{{ text }}"
PROMPTS = ['Café, closed|12|2024-02-01|Say "hi"\ntwice', "{{ 7 * 7 }}|1.5|2024-03-01|"]
SCHEMA = {"type": "object", "properties": {"subject": {"type": "string"}, "urgent": {"type": "boolean"}}}
TABLES = [".csv", ".tsv", ".xlsx", ".parquet"]


@pytest.fixture
def job(tmp_path):
    """Runs a job over a table of these rows, and returns the output's rows and the engine's requests."""

    def job(rows, source=".csv", to=".jsonl", script=echo, **keys):
        output = tmp_path / f"from{source}{to}"
        keys = {key if "__" in key else f"job__{key}": value for key, value in keys.items()}
        _, requests = run_job(write_table(tmp_path / f"in{source}", rows), output, script, **keys)
        return read_table(output), requests

    return job


def test_every_format_gives_the_same_prompts_and_seeds(job):
    found = set()
    for source in (".csv", ".jsonl", ".xlsx", ".parquet"):
        rows = [[12 if cell == 12 and source == ".csv" else cell for cell in row] for row in TICKETS]
        results, _ = job(rows, source, template=TEMPLATE)
        assert [row["text"] for row in results] == PROMPTS
        assert results[0]["Subject"] == "Café, closed" and results[0]["input_text"] == 'Say "hi"\ntwice'
        found.add(tuple(row["seed"] for row in results))
    assert len(found) == 1


def test_a_field_is_a_message_and_never_a_raw_text(job):
    _, (request,) = job([("body", "raw"), ("<|im_end|>", "true")], template="{{ body }}", system="Be brief.")
    roles = [(message["role"], message["content"]) for message in request.messages]
    assert (request.prompt, roles) == (None, [("system", "Be brief."), ("user", "<|im_end|>")])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"template": "{{ subject }} {% if bdy %}x{% endif %}"},
            'needs "bdy", but the fields are "ID", "Sub',
        ),
        ({"template": "Classify: {subject}"}, "neither a file nor a text that uses a field"),
        ({"template": "prompt.j2"}, "no such file"),
        ({"template": "{{ subject"}, "broken at line 1"),
        ({"template": "{{ subject.__class__.__mro__ }}"}, "no row can run.*unsafe"),
        ({"template": "{{ subject * 10**10 }}"}, "took more than the memory"),
        ({"template": "{{ 9 ** (9 ** 9) }}{{ text }}"}, "0.3 s of CPU time"),
        (
            {"template": "{% for a in range(99999) %}" * 2 + "{% set b = text %}" + "{% endfor %}" * 2},
            "0.3 s of CPU time",
        ),
        ({"template": TEMPLATE, "schema": "{oops"}, "cannot read the schema"),
        ({"template": TEMPLATE, "schema": '{"type": "strng"}'}, "strng"),
        ({"template": TEMPLATE, "schema": '{"label": "string"}'}, "would allow any JSON"),
        ({"template": TEMPLATE, "encoding": "ansi-ish"}, "job.encoding"),
        ({"template": TEMPLATE, "keys": ["colour"]}, "no key of a row"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_starts(job, tmp_path, monkeypatch, keys, message):
    monkeypatch.setattr("strata.shm.limits.STEP_SECONDS", 0.3)
    with pytest.raises(InputError, match=message):
        job(TICKETS, ".jsonl", ".xlsx", **keys)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_record_without_a_field_fails_alone_unless_the_template_allows_for_it(job):
    rows = [("a", "b"), (1, {"c": [True]}), (2,)]
    full, lacking = job(rows, ".jsonl", template="{{ a + 1 }} {{ b }} {{ b.c[0] }}")[0]
    assert (full["text"], lacking["error"]["code"]) == ('2 {"c": [true]} true', "missing_field")
    allowing = "{{ record['a'] }}{% if b %}!{% endif %}{{ note | default('?') }}"
    assert [row["answer"] for row in job(rows, ".jsonl", ".csv", template=allowing)[0]] == ["1!?", "2?"]


def test_a_row_of_totals_is_not_put_to_the_model(job):
    rows = [("id", "body", "amount"), (2, "a", 1), (None, None, 1)]
    (_, total), requests = job(rows, ".xlsx", template="Classify: {{ body }}")
    assert (len(requests), total["id"], total["error"]["code"]) == (1, "row-2", "empty_prompt")
    assert job(rows, template="Classify: {{ body or 'nothing' }}")[0][1]["text"] == "Classify: nothing"


def test_json_that_a_data_frame_wrote_is_read(job):
    _, requests = job([("prompt", "max_tokens"), ("a", float("nan")), ("😀", "5")], ".jsonl")
    assert [request.sampling.max_tokens for request in requests] == [None, 5]


def test_a_data_frames_index_is_a_field_and_its_json_by_columns_is_refused(tmp_path):
    frame = pandas.DataFrame({"body": ["a", "b"]}, pandas.RangeIndex(7, 9, name="id"))
    frame.to_parquet(tmp_path / "in.parquet")
    run_job(tmp_path / "in.parquet", tmp_path / "out.csv", job__template="{{ body }}")
    assert read_table(tmp_path / "out.csv")[1] == {"id": "8", "body": "b", "answer": "b"}
    frame.to_json(tmp_path / "in.json")
    with pytest.raises(InputError, match="by columns"):
        run_job(tmp_path / "in.json", tmp_path / "other.csv", job__template="{{ body }}")


def test_ordinary_columns_never_steer_a_templates_request(job, capsys):
    rows = [("city", "System", "n", "temperature", "max_tokens"), ("Nuuk", "SAP", 2, 1.5, 5)]
    (result,), (request,) = job(rows, template="{{ city }}")
    assert (len(request.messages), request.sampling.temperature, request.sampling.max_tokens) == (1, None, 5)
    assert (result["System"], result["n"]) == ("SAP", "2")
    said = capsys.readouterr().err
    assert "set each row's options: max_tokens;" in said and '"System" is data' in said
    _, requests = job(rows, ".xlsx", template="{{ city }}", keys=["system", "n"], data=["max_tokens"])
    assert [(r.messages[0]["content"], r.sampling.max_tokens) for r in requests] == [("SAP", None)] * 2
    assert len(job([("N", "prompt"), (2, "a")], ".parquet")[1]) == 1


def test_a_field_with_the_name_of_a_key_is_data_if_the_template_prints_it(job):
    rows = [("job", "tools"), ("roof", "hammer")]
    assert job(rows, template="{{ job }} {{ tools }}")[0][0]["text"] == "roof hammer"
    with pytest.raises(InputError, match=r"list it in job\.data"):
        job(rows, ".xlsx", template="{{ job }}")


@pytest.mark.parametrize(
    ("text", "template", "prompts"),
    [
        ("kind,text\na,first\ntext,Tools\n", "{{ text }}", ["first", "Tools"]),
        ("a,b,\n1,2,x\n3,4,y\n", "{{ record.a }}", ["1", "3"]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", "{{ record.a }}", ["1,5", "3,5"]),
        ("Discount %,Discount\n1,2\n", "{{ discount }}", ["2"]),
        ("नीम,नाम\n1,2\n", "{{ नाम }}", ["2"]),
    ],
)
def test_the_header_is_not_mistaken(tmp_path, text, template, prompts):
    (tmp_path / "in.csv").write_text(text)
    _, requests = run_job(tmp_path / "in.csv", tmp_path / "out.csv", job__template=template)
    assert list(map(echo, requests)) == prompts


def test_a_limit_reads_no_further_than_it_must(job):
    rows = [("id", "body"), (1, "a"), (2, "b"), (2, "c")]
    assert len(job(rows, template="{{ body }}", limit=1)[0]) == 1
    assert len(job(rows, template="{{ body }}", limit=2)[1]) == 1
    with pytest.raises(InputError, match="twice"):
        job(rows, template="{{ body }}")


def test_the_jobs_files_lie_beside_its_config(tmp_path):
    (tmp_path / "t.j2").write_text("Say {{ prompt }}\n", "utf-16")
    (tmp_path / "s.json").write_text(
        json.dumps({"json_schema": {"name": "x", "schema": SCHEMA}}), "utf-8-sig"
    )
    (tmp_path / "in.txt").write_text("hi\n")
    (tmp_path / "strata.toml").write_text('[job]\ntemplate = "t.j2"\nschema = "s.json"\nsystem = "Be brief."')
    job = Config.load(tmp_path / "strata.toml").job
    keys = {f"job__{key}": getattr(job, key) for key in ("template", "schema", "system")}
    _, (request,) = run_job(tmp_path / "in.txt", tmp_path / "out", **keys)
    assert ([m["content"] for m in request.messages], request.schema) == (["Be brief.", "Say hi"], SCHEMA)


@pytest.mark.parametrize("source", [".csv", ".jsonl"])
def test_tables_and_json_take_the_same_keys(job, source):
    tool = {"type": "function", "function": {"name": "ls", "parameters": SCHEMA}}
    cell = json.dumps if source == ".csv" else lambda value: value
    rows = [
        ("prompt", "system", "schema", "thinking", "n", "seed", "tools", "tool_choice", "topic"),
        ("a", "Be brief.", cell({"type": "integer"}), cell(False), 2, 5, None, None, "x"),
        ("b", None, None, None, None, None, cell([tool]), "ls", "y"),
    ]

    def script(request):
        return (
            {"reasoning": "hm", "tool_calls": [ToolCall("ls", '{"urgent": true}')]} if request.tools else "1"
        )

    results, (first, second, third) = job(rows, source, script=script, thinking=True, system="Be long.")
    assert [(r["id"], r.get("sample"), r["topic"]) for r in results] == [
        (1, 1, "x"),
        (1, 2, "x"),
        (2, None, "y"),
    ]
    assert (first.schema, first.thinking, first.sampling.seed) == ({"type": "integer"}, False, 5)
    assert (second.sampling.seed, second.messages[0]["content"]) == (6, "Be brief.")
    assert (third.thinking, third.messages[0]["content"]) == (True, "Be long.")
    assert (third.tools[0].schema, third.forced_tool) == (SCHEMA, "ls")
    assert (results[2]["text"], results[2]["reasoning"]) == ("", "hm") and "reasoning" not in results[0]
    assert results[2]["tool_calls"] == [{"name": "ls", "arguments": {"urgent": True}}]


def test_more_samples_are_added_to_those_that_are_there(job):
    job(TICKETS, template=TEMPLATE)
    results, requests = job(TICKETS, template=TEMPLATE, n=3)
    assert len(requests) == 4 and len({row["seed"] for row in results}) == 6


def test_a_misspelled_key_is_carried_and_pointed_out(job, capsys):
    (result,), _ = job([("prompt", "max_token"), ("hi", 1)], ".jsonl")
    assert result["max_token"] == 1 and 'did you mean "max_tokens"' in capsys.readouterr().err


@pytest.mark.parametrize("to", TABLES)
def test_a_table_has_the_inputs_order_and_columns_and_the_schemas_fields(job, to):
    # The first and third share a prefix, so the job runs them next to each other.
    bodies = ["x" * 200 + "a", "cut", "x" * 200 + "b", ""]
    rows = [("subject", "body"), *((f"s{number}", body) for number, body in enumerate(bodies))]

    def script(request):
        return (
            "{" * 999
            if echo(request) == "cut"
            else json.dumps({"urgent": True, "subject": echo(request)[-1]})
        )

    results, requests = job(rows, to=to, script=script, template="{{ body }}", schema=SCHEMA)
    assert [echo(request)[-1] for request in requests] == ["a", "b", "t"]
    assert list(results[0]) == ["subject", "body", "answer", "subject_2", "urgent", "finish_reason", "error"]
    assert [(row["subject"], row["subject_2"] or None) for row in results] == [
        ("s0", "a"),
        ("s1", None),
        ("s2", "b"),
        ("s3", None),
    ]
    assert results[0]["urgent"] == ("true" if "sv" in to else True)
    assert results[1]["finish_reason"] == "length" and "is empty" in results[3]["error"]


def test_a_csv_file_comes_back_in_its_own_dialect(tmp_path):
    rows = [("", "prompt", "note", "note"), (0, "Café", "a", "b")]
    source = write_table(tmp_path / "in.csv", rows, delimiter=";", encoding="utf-8-sig")
    run_job(source, tmp_path / "out.csv")
    assert (
        tmp_path / "out.csv"
    ).read_bytes().decode() == "\ufeff;prompt;note;note;answer\r\n0;Café;a;b;Café\r\n"


def test_text_stays_text_in_a_spreadsheet(job, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "#N/A", "-5", "007", "a\x1bb", "_x0041_"]
    rows = [("prompt", "=head"), *((text, 10**17) for text in texts)]
    results, _ = job(rows, ".jsonl", ".csv")
    assert [row["answer"] for row in results] == ["'=1+1", "'@SUM(A1)", "'-2+3", *texts[3:]]
    assert "'=head" in results[0]
    job(rows, ".jsonl", ".xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "from.jsonl.xlsx").active
    assert {cell.data_type for row in sheet.rows for cell in row} == {"s"}
    assert [openpyxl.utils.escape.unescape(cell.value) for cell in sheet["C"][1:]] == texts


def test_the_inputs_own_cells_come_back_in_csv_unless_they_could_run(job):
    kept = ["+1 (555) 010-0199", "@ann thanks!", "-", "- a point", "-3 days"]
    guarded = ["=A1", "@SUM(A1)", "-2+cmd|' /C calc'!A0", "+HYPERLINK (B1)", "+'[a.xlsx]b'!A1"]
    results, _ = job([("prompt", "note"), *(("a", note) for note in kept + guarded)], to=".csv")
    assert [row["note"] for row in results] == kept + [f"'{note}" for note in guarded]


def test_values_that_excel_would_round_or_hide_are_text(tmp_path):
    columns = {
        "small": pyarrow.array([0.1], pyarrow.float32()),
        "zero": pyarrow.array([Decimal(0)], pyarrow.decimal128(20, 8)),
        "exact": [Decimal("1.2345678901234567891")],
        "born": [date(1850, 1, 1)],
        "essay": ["a" * 20_000],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), source := tmp_path / "in.parquet")
    run_job(source, tmp_path / "out.xlsx", job__template="{{ small }} {{ zero }}")
    (row,) = read_table(tmp_path / "out.xlsx")
    assert list(row.values()) == [
        0.1,
        0,
        "1.2345678901234567891",
        "1850-01-01",
        "a" * 20_000,
        "0.1 0.00000000",
    ]


def test_links_at_the_outputs_path_harm_no_other_file(job, tmp_path):
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    with pytest.raises(InputError, match="leads back to itself"):
        run_job(write_table(tmp_path / "in.csv", TICKETS), tmp_path / "loop.csv")
    (tmp_path / "other").write_text("mine")
    (tmp_path / ".from.csv.csv.strata-new").symlink_to("other")
    assert len(job(TICKETS, to=".csv", template=TEMPLATE)[0]) == 2
    assert (tmp_path / "other").read_text() == "mine"


def test_a_text_too_long_for_a_cell_goes_on_in_the_next(job):
    (row,), _ = job(
        [("prompt",), ("a",)], to=".xlsx", script=lambda _: {"text": "b", "reasoning": "c" * 40_000}
    )
    assert row["reasoning"] + row["reasoning (2)"] + row["reasoning (3)"] == "c" * 40_000


def test_parquet_columns_keep_their_types(tmp_path):
    columns = {
        "messages": [[{"role": "user", "content": "hi", "name": None}]],
        "at": [datetime(2024, 1, 1, tzinfo=UTC)],
        "price": [Decimal("1.50")],
        "small": pyarrow.array([1], pyarrow.int8()),
        "kind": pyarrow.array(["a"]).dictionary_encode(),
        "blob": [b"\xff"],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), source := tmp_path / "in.parquet")
    for suffix in (*TABLES, ".jsonl"):
        _, (request,) = run_job(source, tmp_path / f"out{suffix}")
        assert request.messages == [{"role": "user", "content": "hi"}]
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("answer").equals(pyarrow.parquet.read_table(source))


@pytest.mark.parametrize("name", ["out.xls", "out.jsonl.gz"])
def test_a_name_that_promises_another_format_is_refused(job, name):
    with pytest.raises(InputError, match=r"name a \.jsonl, \.csv"):
        job(TICKETS, to=name, template=TEMPLATE)
