"""Batch jobs in this process, with a script in place of the engine."""

import contextlib
import csv
import json
import os
import signal
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow.parquet

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Config, InputError, Result
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, open_job
from strata.pipeline.results import Usage
from strata.workers.messages import Lookups

MODEL = Path(__file__).parents[1] / "recorded/0.2.0/model.gguf"  # a job only takes its hash
AUTO_CONTEXT = 1000


def echo(request):
    return request.messages[-1]["content"] if request.messages else str(request.prompt)


class ScriptedEngine:
    """Answers with `script(request)`: a text, or fields of a Result. A character counts as a token."""

    together = contextlib.nullcontext

    def __init__(self, config, script):
        self.config, self.sampling, self.requests, self._script = config, config.sampling, [], script
        context = AUTO_CONTEXT if config.model.context == "auto" else config.model.context
        self.spec = SimpleNamespace(slots=1, context=context, device=None)
        self.model_file = GgufFile(config.model.source)

    def submit(self, request):
        self.requests.append(request)
        if (room := self.spec.context - len(echo(request))) < 1:
            raise InputError("the prompt is too long", "context_length_exceeded")
        room = min(room, request.sampling.max_tokens or self.sampling.max_tokens or room)
        fields = self._script(request)
        fields = {"text": fields} if isinstance(fields, str) else fields
        whole = fields.pop("text", "")
        usage = Usage(prompt_tokens=len(echo(request)), completion_tokens=len(whole[:room]), cached_tokens=0)
        future = Future()
        future.set_result(
            Result(
                text=whole[:room],
                tokens=[],
                finish_reason="length" if len(whole) > room else "stop",
                usage=usage,
                lookups=Lookups(),
                seed=request.sampling.seed,
                logprobs=None,
                state_hash=None,
                first_token_s=0,
                last_token_s=0,
                **fields,
            )
        )
        return future


def run_job(prompts, output, script=echo, **dotted):
    """Returns the summary, and the requests that the engine got. In keywords, `__` stands for the dot."""
    overrides = {"model.source": MODEL} | {key.replace("__", "."): value for key, value in dotted.items()}
    with open_source(prompts) as source, open_job(Config.load(None, overrides), source, output) as job:
        engine = ScriptedEngine(job.config, script)
        job.run(Runner.of(engine)) if job.summary.left else job.finish()
    return job.summary, engine.requests


def run_job_until(moment, *job, **dotted):
    """Kills this process at its call or return with this number. Without one, returns how many there are."""
    count, pid = 0, os.getpid()

    def watch(*_):
        nonlocal count
        if (count := count + 1) == moment and os.getpid() == pid:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    run_job(*job, **dotted)
    sys.setprofile(None)
    return count


def write_table(path, rows, **options):
    """`rows` begins with the header. The suffix gives the format."""
    records = [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
    else:
        with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
            csv.writer(file, **options).writerows(rows)
    return path


def read_table(path):
    """As a list of dictionaries."""
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8-sig") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file if line.strip()]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
