"""Reading prompts, and putting them in order. No engine runs here."""

import csv
import gzip
import io
import json
import os
import random

import pytest

from strata.pipeline import InputError
from strata.pipeline.batch import json_rows, ordering, rows
from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.sources import open_source

PROMPTS = ["Café, please", 'Say "hi"; twice', "a\u2028b"]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
TABLE = 'prompt,note\n"Café, please",x\n"Say ""hi""; twice",y\na\u2028b,z\n'
CLEAN = {
    "a.jsonl": JSON_LINES,
    "jsonl.txt": JSON_LINES,
    "a.json": json.dumps(OBJECTS),
    "array.jsonl": json.dumps(OBJECTS, indent=2),
    "strings.json": json.dumps(PROMPTS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "a.csv": TABLE,
    "table": TABLE,
    "semicolons.csv": 'sep=;\nNote; PROMPT \nx;Café, please\n;\ny;"Say ""hi""; twice"\nz;a\u2028b;\n',
    "title.csv": 'Prompt\nExported today\n\nid,Prompt\n,"Café, please"\n,Say "hi"; twice\n,a\u2028b\n',
    "one-column.csv": 'Prompt\nCafé, please\nSay "hi"; twice\na\u2028b\n',
    "a.tsv": 'prompt\tnote\nCafé, please\tx\nSay "hi"; twice\ty\nprompt\tnote\na\u2028b\tz\n',
    "a.txt": "\n\n".join(PROMPTS),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with open_source(tmp_path / name) as source:
            return list(source.rows())

    return read


@pytest.mark.parametrize("name", CLEAN)
def test_every_format_gives_the_same_rows_however_it_is_saved(read, name):
    expected = [(row.id, row.prompt, row.hash) for row in read(JSON_LINES)]
    assert [row[:2] for row in expected] == list(enumerate(PROMPTS, start=1))
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            data = f"\n{CLEAN[name]}\n  \n".replace("\n", newline).encode(encoding)
            assert [(row.id, row.prompt, row.hash) for row in read(data, name)] == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", JSON_LINES.encode("utf-16-le"), "UTF-16"),
        ("a.jsonl", JSON_LINES.encode("utf-16-be"), "UTF-16"),
        ("a.txt", "hello".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "compressed"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.csv", "id,question\n1,hi\n", "\"prompt\" column; the file begins with 'id,question'"),
        ("a.csv", "prompt,Prompt\na,b\n", '"prompt" twice'),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n4,"d"\n', "quote that opens on line 3"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"', "starts on line 3 is never closed"),
        ("a.json", '[\n{"prompt": "a"},\n', "array is never closed"),
        ("a.json", '[\n{"prompt": "a\nb"}]', "line 2 has a string that is not closed"),
        ("a.json", '[\n{"prompt": "a"}},\n{}]', "line 2 has a } that closes nothing"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(read, name, data, message):
    with pytest.raises(InputError, match=message):
        read(data, name)


@pytest.mark.parametrize("first", ["Be brief, prompt, and polite", "[INST] hi", "{name} is here"])
def test_prose_is_not_taken_for_another_format(read, first):
    assert [row.prompt for row in read(f"{first}\nsecond\n", "a.txt")] == [first, "second"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "JSON"),
        (b'["hi"]', "JSON object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "JSON"),
        pytest.param(b'{"messages": ' + b"[" * 100_000, "64 levels", id="deep"),
        (b"{}", '"prompt" or "messages"'),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": "a", "messages": []}', '"prompt" or "messages"'),
        (b'{"promt": "a"}', 'did you mean "prompt"'),
        (b'{"prompt": [1, "a"]}', "prompt must be"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens must be"),
        (b'{"prompt": "a", "id": 1.5}', "id must be"),
    ],
)
def test_a_bad_row_leaves_its_neighbours_alone(read, line, message):
    good = b'{"prompt":"a"}\n'
    before, bad, after = read(good + b"\n" + line + b"\n" + good)
    assert (before.prompt, after.prompt, after.id, bad.line) == ("a", "a", 3, 3)
    assert message in bad.error[1]
    assert [bool(row.error) for row in read(line + b"\n" + good)] == [True, False]


def test_the_limit_on_nesting_is_exact(read):
    def nested(levels):
        return '{"messages": [{"a": ' + "[" * (levels - 3) + "]" * (levels - 3) + ', "b": []}]}\n'

    fits, too_deep = read(nested(64) + nested(65))
    assert (fits.error, too_deep.error[0]) == (None, "row_too_deep")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.jsonl", '{"prompt":"LONG"}\n{"prompt":"b"}\n'),
        ("a.json", '[{"prompt":"LONG"},{"prompt":"b"}]'),
        ("a.csv", "prompt,id\nLONG,1\nb,2\n"),
        ("a.txt", "LONG\nb"),
    ],
)
def test_a_row_past_the_limit_is_skipped_whole(read, name, layout):
    bad, after = read(layout.replace("LONG", "a" * (rows.MAX_ROW_CHARACTERS + 1)), name)
    assert (bad.error[0], after.prompt) == ("row_too_large", "b")


def random_texts(seed, count):
    generator = random.Random(seed)
    return [
        "x" + "".join(generator.choices('ab"\\[]{},;\n\t€ ', k=generator.randrange(20))) for _ in range(count)
    ]


@pytest.mark.parametrize("chunk", [1, 2, 7, 1 << 16])
@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_as_the_standard_library_wrote_it(read, monkeypatch, chunk, indent):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
    chats = [[{"role": "user", "content": text}] for text in random_texts(chunk, 100)]
    found = read(json.dumps([{"messages": chat} for chat in chats], indent=indent), "a.json")
    assert [row.prompt for row in found] == chats
    assert [row.line for row in found] == [2 + 8 * index if indent else 1 for index in range(100)]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_is_read_as_the_standard_library_wrote_it(read, delimiter):
    texts, table = random_texts(0, 100), io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    found = read(table.getvalue(), "a.csv")
    assert [row.prompt for row in found] == texts
    assert found[-1].line == 101 + "".join(texts[:-1]).count("\n")


def test_cells_get_the_types_of_their_columns(read, capsys):
    header = "ID;System;Prompt;Temperature;Max Tokens;ignore_eos;stop;Remarks\n"
    full, empty, thousand, extra = read(
        header + "007;be brief;42;0,7;64.0;TRUE;1;x\nb;;hi;;;;;\nc;;hi;;1.000\nd;;hi;;;;;;spilt\n", "a.csv"
    )
    assert (full.id, [message["content"] for message in full.prompt]) == ("007", ["be brief", "42"])
    assert full.options == {"temperature": 0.7, "max_tokens": 64, "ignore_eos": True, "stop": "1"}
    assert (empty.prompt, empty.options) == ("hi", {})
    assert 'not "1.000"' in thousand.error[1] and "more cells" in extra.error[1]
    assert "not used: remarks" in capsys.readouterr().err


def test_a_row_that_is_spelled_another_way_is_the_same_row(read):
    plain, respelled, changed = read(
        '{"id": 5, "prompt": "a", "temperature": 1, "max_tokens": 4}\n'
        '{"max_tokens":4.0,"seed":null,"temperature":1.0,"prompt":"\\u0061","id":5}\n'
        '{"id": 5, "prompt": "a", "temperature": 1, "max_tokens": 5}\n'
    )
    assert plain.hash == respelled.hash != changed.hash


def test_a_folder_has_a_prompt_a_file(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "b.txt": "one\r\ntwo\r\n".encode("utf-16"),
        "sub/a": b"three",
        "c.png": b"\0\0",
        ".DS_Store": b"x",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    with open_source(tmp_path) as source:
        found = [(row.id, row.prompt) for row in source.rows()]
    assert found == [("b.txt", "one\ntwo"), ("c.png", None), ("pipe", None), ("sub/a", "three")]


def test_rows_with_a_common_prefix_come_together_and_others_keep_their_order():
    def order(prompts):
        listed = [Row(number=n, line=n, id=n, prompt=prompt) for n, prompt in enumerate(prompts)]
        return [row.number for row in ordering.by_prefix(listed)]

    system, first, second = "s" * 500, "z" * 200, "a" * 200
    assert order(["c", "b", "a", "b2"]) == [0, 1, 2, 3]
    assert order([system + first + "1", system + second, "other", system + first + "2"]) == [0, 3, 1, 2]


def test_ordering_reads_one_window_ahead():
    listed = (Row(number=n, line=n, id=n, prompt="hi") for n in range(10**9))
    assert next(ordering.by_prefix(listed)).number == 0
    assert next(listed).number == ordering.WINDOW_ROWS
