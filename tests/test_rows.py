import pytest

from strata.pipeline import InputError, rows
from strata.pipeline.rows import BadRow, Row, open_rows


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(data)
        with open_rows(path) as found:
            return list(found)

    return read


def test_bom_crlf_and_blank_lines_are_accepted(read):
    data = '\ufeff{"prompt":"hi"}\r\n\r\n  \r\n{"prompt":"a\u2028b","id":"x","seed":7}'.encode()
    assert read(data) == [
        Row(id=1, line=1, prompt="hi"),
        Row(id="x", line=4, prompt="a\u2028b", options={"seed": 7}),
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named(read, encoding):
    with pytest.raises(InputError, match="UTF-16"):
        read('{"prompt":"hi"}'.encode(encoding))


def test_a_file_without_rows_is_refused(read):
    with pytest.raises(InputError, match="no prompts"):
        read(b"\n\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "JSON"),
        (b'["hi"]', "JSON object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "JSON"),
        pytest.param(b'{"messages": ' + b"[" * 100_000, "JSON", id="deep"),
        (b"{}", '"prompt" or "messages"'),
        (b'{"prompt": "a", "messages": []}', '"prompt" or "messages"'),
        (b'{"promt": "a"}', 'did you mean "prompt"'),
        (b'{"prompt": [1, "a"]}', "prompt must be"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens must be"),
        (b'{"prompt": "a", "id": 1.5}', "id must be"),
    ],
)
def test_a_bad_row_leaves_its_neighbours_alone(read, line, message):
    before, bad, after = read(b'{"prompt":"a"}\n' + line + b'\n{"prompt":"b"}\n')
    assert (before.prompt, after.prompt, after.id) == ("a", "b", 3)
    assert isinstance(bad, BadRow) and (bad.id, bad.line) == (2, 2)
    assert message in str(bad.error)


def test_an_overlong_line_is_skipped_whole(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE_CHARACTERS", 32)
    bad, after = read(b'{"prompt":"' + b"a" * 100 + b'"}\n{"prompt":"b"}\n')
    assert bad.error.code == "row_too_large"
    assert after == Row(id=2, line=2, prompt="b")
