"""Jobs whose process is killed at a random call. A script stands in for the engine."""

import multiprocessing
import random
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest
from scripted_jobs import read_table, run_job, run_job_until, write_table


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
def test_kills_at_random_moments_leave_each_row_once_and_no_partial_table(tmp_path, suffix, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = write_table(tmp_path / "in.csv", [("body",), *((f"b{number}",) for number in range(40))])
    keys, generator = {"job__template": "{{ body }}"}, random.Random(suffix)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["strata.pipeline.batch.job", "pyarrow.parquet", "openpyxl", "pytest"])
    with ProcessPoolExecutor(1, context) as pool:
        moments = pool.submit(run_job_until, None, source, tmp_path / f"whole{suffix}", **keys).result()
    expected, kills = read_table(tmp_path / f"whole{suffix}"), 0
    for trial in range(4):
        output = tmp_path / f"out{trial}{suffix}"
        for _ in range(2):
            job = (generator.randrange(moments // 8, moments), source, output)
            process = context.Process(target=run_job_until, args=job, kwargs=keys)
            process.start()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            kills += bool(process.exitcode)
            assert suffix == ".jsonl" or not output.exists() or read_table(output) == expected
        run_job(source, output, **keys)
        assert read_table(output) == expected
    assert kills >= 4 and not list(tmp_path.glob(".*"))
