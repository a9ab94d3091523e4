import os
import subprocess
import sys

from strata.tools.piped import piped_text


def test_a_slow_command_of_the_pipeline_is_waited_for(monkeypatch):
    with subprocess.Popen(
        ["sh", "-c", "sleep 0.5; echo late"], stdout=subprocess.PIPE, text=True
    ) as producer:
        monkeypatch.setattr(sys, "stdin", producer.stdout)
        assert piped_text() == "late\n"


def test_a_pipe_that_a_parent_left_open_is_not_waited_for(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        monkeypatch.setattr(sys, "stdin", pipe)
        assert piped_text() == ""


def test_a_redirected_file_is_read_unless_a_loop_is_reading_it(monkeypatch, tmp_path):
    (path := tmp_path / "in.txt").write_text("é\nb\n", "utf-16")
    for start, expected in [(0, "é\nb\n"), (6, "")]:
        with path.open() as file:
            os.lseek(file.fileno(), start, os.SEEK_SET)
            monkeypatch.setattr(sys, "stdin", file)
            assert piped_text() == expected
