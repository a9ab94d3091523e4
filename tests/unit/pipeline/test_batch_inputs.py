"""Reading prompts, and putting them in order. No engine runs here."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import zipfile

import openpyxl
import pyarrow
import pytest
from scripted_jobs import write_table

from strata.pipeline import InputError
from strata.pipeline.batch import ordering
from strata.pipeline.batch.index import Index
from strata.pipeline.batch.inputs import json_records
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.records import MAX_ROW_CHARACTERS
from strata.pipeline.batch.rows import Row
from strata.pipeline.batch.task import Task
from strata.pipeline.config import Job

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


def rows_in(path, encoding=None, sheet=None):
    job = Job(encoding=encoding, sheet=sheet)
    with (
        open_source(path) as source,
        contextlib.closing(Index(source, Task.load(job), job)) as index,
    ):
        return list(index.pending())


def zipped(data, names=("a.csv",)):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
        for name in names:
            members.writestr(zipfile.ZipInfo(name), data)
    return archive.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts.jsonl", encoding=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return rows_in(tmp_path / name, encoding)

    return read


@pytest.mark.parametrize("name", CLEAN)
def test_every_format_gives_the_same_rows_however_it_is_saved(read, name):
    expected = [(row.id, row.prompt, row.hash) for row in read(JSON_LINES)]
    assert [row[:2] for row in expected] == list(enumerate(PROMPTS, start=1))
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            data = f"\n{CLEAN[name]}\n  \n".replace("\n", newline).encode(encoding)
            assert [(row.id, row.prompt, row.hash) for row in read(data, name)] == expected


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, bz2.compress, lzma.compress, zipped, lambda data: pyarrow.compress(data, "zstd", True)],
)
def test_a_compressed_file_is_read_under_any_name_and_refused_if_cut_short(read, compress):
    data = compress(TABLE.encode())
    for name in ("a.csv.z", "prompts"):
        assert [row.prompt for row in read(data, name)] == PROMPTS
    with pytest.raises(InputError, match="damaged or cut short"):
        read(data[:-9], "a.csv.z")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_binary_table_gives_the_same_rows_and_is_refused_if_cut_short(read, tmp_path, suffix):
    table = [("Prompt", "Max Tokens"), *zip(PROMPTS, (None, 4.0, 5), strict=True)]
    expected = rows_in(write_table(tmp_path / "a.csv", table))
    data = write_table(tmp_path / f"a{suffix}", table).read_bytes()
    assert [row.hash for row in read(data, "unnamed")] == [row.hash for row in expected]
    with pytest.raises(InputError, match=r"cut short|cannot read it as Parquet"):
        read(data[:-30], f"a{suffix}")


def test_a_workbook_is_read_from_the_sheet_with_the_prompts(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this export"])
    sheet = book.create_sheet("Data")
    for row in (["Title"], [], ["id", "prompt"], [7, 42], [], [8, "=1+1", None, "beside"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    found = [(row.line, row.id, row.prompt, row.carried) for row in rows_in(tmp_path / "a.xlsx")]
    assert found == [(4, 7, "42", {}), (6, 8, "=1+1", {"column_4": "beside"})]


def test_one_of_several_fitting_sheets_must_be_named_and_padded_numbers_keep_their_zeros(tmp_path):
    book = openpyxl.Workbook()
    for month, code in (("Jan", 1), ("Feb", 2134)):
        sheet = book.create_sheet(month)
        sheet["A1"], sheet["A2"] = "prompt", code
        sheet["A2"].number_format = "00000"
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r'"Jan", "Feb" all fit.*job\.sheet'):
        rows_in(path)
    with pytest.raises(InputError, match='no worksheet "Mar"'):
        rows_in(path, sheet="Mar")
    assert [row.prompt for row in rows_in(path, sheet="Feb")] == ["02134"]


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt\nok\nCafé\n"), ("a.txt", "ok\n\nCafé\n")])
def test_a_windows_code_page_is_named_once_and_read_on_request(read, name, text):
    with pytest.raises(InputError, match=r"line 3 is not UTF-8.*Windows code page.*job\.encoding"):
        read(text.encode("cp1252"), name)
    assert [row.prompt for row in read(text.encode("cp1252"), name, "cp1252")] == ["ok", "Café"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "hello".encode("utf-16")[:-1], "not valid utf-16"),
        pytest.param("a.7z", random.Random(0).randbytes(999), "not text", id="binary"),
        pytest.param("a.zip", zipped(b"hi", ("a", "b")), "archive of 2 files", id="zip"),
        pytest.param(
            "a.tgz", gzip.compress(tarfile.TarInfo("a").tobuf() + b"hi\n" * 9999), "tar archive", id="tar"
        ),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        (
            "a.csv",
            "id,question\n1,hi\n",
            'no "prompt" column or field, only "id", "question"; use --template',
        ),
        ("a.jsonl", '{"question": "hi"}', 'only "question"'),
        ("a.csv", "prompt\n", "holds no prompts"),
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
    bad, after = read(layout.replace("LONG", "a" * (MAX_ROW_CHARACTERS + 1)), name)
    assert (bad.error[0], after.prompt) == ("row_too_large", "b")


def random_texts(seed, count):
    generator = random.Random(seed)
    return [
        "x" + "".join(generator.choices('ab"\\[]{},;\n\t€ ', k=generator.randrange(20))) for _ in range(count)
    ]


@pytest.mark.parametrize("chunk", [1, 2, 7, 1 << 16])
@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_as_the_standard_library_wrote_it(read, monkeypatch, chunk, indent):
    monkeypatch.setattr(json_records, "_CHUNK_CHARACTERS", chunk)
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


def test_cells_get_the_types_of_their_columns(read):
    header = "ID;System;Prompt;Temperature;Max Tokens;ignore_eos;stop;Remarks\n"
    full, empty, thousand, extra = read(
        header + "007;be brief;42;0,7;64.0;TRUE;1;x\nb;;hi;;;;;\nc;;hi;;1.000\nd;;hi;;;;;;spilt\n", "a.csv"
    )
    assert (full.id, [message["content"] for message in full.prompt]) == ("007", ["be brief", "42"])
    assert full.options == {"temperature": 0.7, "max_tokens": 64, "ignore_eos": True, "stop": "1"}
    assert (empty.prompt, empty.options) == ("hi", {})
    assert 'not "1.000"' in thousand.error[1] and "more cells" in extra.error[1]
    assert full.carried == {"Remarks": "x"}


def test_a_row_that_is_spelled_another_way_is_the_same_row(read):
    (plain,) = read('{"id": 5, "prompt": "a", "temperature": 1, "max_tokens": 4}')
    (respelled,) = read('{"max_tokens":4.0,"seed":null,"Temperature":1.0,"prompt":"\\u0061","id":5,"note":1}')
    (changed,) = read('{"id": 5, "prompt": "a", "temperature": 1, "max_tokens": 5}')
    assert plain.hash == respelled.hash != changed.hash


def test_a_folder_has_a_prompt_a_file(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "b.txt": "one\r\ntwo\r\n".encode("utf-16"),
        "sub/a": b"three",
        "c.png": bytes(9),
        "d.xz": lzma.compress(b"4"),
        ".DS_Store": b"x",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    found = [(row.id, row.prompt) for row in rows_in(tmp_path)]
    assert found == [
        ("b.txt", "one\ntwo"),
        ("c.png", None),
        ("d.xz", "4"),
        ("pipe", None),
        ("sub/a", "three"),
    ]


def test_linked_folders_are_followed_but_not_in_a_loop(tmp_path):
    for name in ("prompts", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text(name)
    links = {"prompts/more": "elsewhere", "elsewhere/back": "prompts", "prompts/up": ".", "prompts/dead": "x"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    found = [(row.id, row.prompt) for row in rows_in(tmp_path / "prompts")]
    assert found == [("a", "prompts"), ("dead", None), ("more/a", "elsewhere")]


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
