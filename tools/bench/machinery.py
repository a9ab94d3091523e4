"""Times all of a batch job but the engine: reading, templates, ordering, verifying and the output table."""

import contextlib
import csv
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import gguf

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Config, Engine, Result
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, open_job
from strata.pipeline.batch.outputs.table_formats import WRITERS
from strata.pipeline.launch import machine
from strata.pipeline.results import Usage
from strata.shm.errors import InputError, StrataError
from strata.shm.sizes import size
from strata.tools.bench.workload import manual_paragraphs
from strata.tools.tables import print_table
from strata.workers.messages import Lookups

_ANSWER_TOKENS = 12
_JOB = {
    "job.template": "Classify: {{ subject }} {{ body }}",
    "job.schema": {
        "type": "object",
        "properties": {"label": {"type": "string"}, "urgent": {"type": "boolean"}},
    },
}


def run(counts: list[int], suffix: str) -> None:
    if f".{suffix}" not in (*WRITERS, ".jsonl"):
        raise InputError(f"--format is {suffix}; it takes csv, tsv, xlsx, parquet or jsonl")
    lines = []
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write_inputs(folder, count)
            # Each job has a process of its own, and so a peak of memory of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                checks_s, whole_s, before, peak = process.submit(_measure, folder, count, suffix).result()
            times = (f"{checks_s:.1f}", f"{whole_s:.1f}", f"{1e6 * whole_s / count:.0f}")
            lines.append(
                (f"{count:,}", size((folder / "in.csv").stat().st_size), *times, size(before), size(peak))
            )
    header = ("rows", "input", "checks, s", "whole job, s", "microseconds a row", "RAM before", "peak RAM")
    title = f"CPU time from csv to {suffix}, with a scripted answer in place of the engine"
    print_table(header, lines, f"{title}, on {machine.probe().cpu}")


def _write_inputs(folder: Path, count: int) -> None:
    paragraphs = manual_paragraphs()
    with (folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(("id", "subject", "body"))
        # The ids come in no order, which is the hard case for an index.
        table.writerows(
            (f"{n * 2654435761 % 2**32:08x}", f"Ticket {n}", paragraphs[n % len(paragraphs)])
            for n in range(count)
        )
    model = gguf.GGUFWriter(folder / "model.gguf", "none")  # a job only takes its hash
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def _measure(folder: Path, count: int, suffix: str) -> tuple[float, float, int, int]:
    config = Config.load(None, {"model.source": folder / "model.gguf", **_JOB})
    runner = Runner.of(_instant_engine(config))
    before, start = _peak_bytes(), _cpu_seconds()
    with open_source(folder / "in.csv") as source, open_job(config, source, folder / f"out.{suffix}") as job:
        checks_s = _cpu_seconds() - start
        job.run(runner)
    if job.summary.done != count:
        raise StrataError(f"the job of {count} rows ended with {job.summary}")
    return checks_s, _cpu_seconds() - start, before, _peak_bytes()


def _instant_engine(config: Config) -> Engine:
    result = Result(
        text='{"label": "question", "urgent": false}',
        tokens=list(range(1000, 1000 + _ANSWER_TOKENS)),
        finish_reason="stop",
        usage=Usage(prompt_tokens=0, completion_tokens=_ANSWER_TOKENS, cached_tokens=0),
        lookups=Lookups(),
        seed=None,
        logprobs=None,
        state_hash=None,
        first_token_s=0,
        last_token_s=0,
    )

    def submit(*_: object, **__: object) -> Future[Result]:
        future = Future[Result]()
        future.set_result(result)
        return future

    spec = SimpleNamespace(slots=512, context=8192, device=None)
    parts = {"config": config, "sampling": config.sampling, "spec": spec}
    parts["model_file"] = GgufFile(str(config.model.source))
    return cast(Engine, SimpleNamespace(**parts, submit=submit, together=contextlib.nullcontext))


def _cpu_seconds() -> float:
    """With that of the child that renders the template."""
    return sum(os.times()[:4])


def _peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
