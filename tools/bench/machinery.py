"""Times all of a batch job but the engine: reading, checking, ordering, writing and resuming."""

import contextlib
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import gguf
import msgspec

from strata.pipeline import Config, Engine, Result
from strata.pipeline.batch.job import Runner, open_job
from strata.pipeline.batch.sources import open_source
from strata.pipeline.launch import machine
from strata.pipeline.results import Usage
from strata.shm.errors import StrataError
from strata.shm.sizes import size
from strata.tools.bench.workload import manual_paragraphs
from strata.tools.tables import print_table
from strata.workers.messages import Lookups

_ANSWER_TOKENS = 32


def run(counts: list[int]) -> None:
    lines = []
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write_inputs(folder, count)
            for stage, earlier in (("whole job", 0), ("checks of a resume", count)):
                # Each has a process of its own, and so a peak of memory of its own.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, before, peak = process.submit(_measure, folder, count, earlier).result()
                figures = (f"{seconds:.1f}", f"{1e6 * seconds / count:.0f}", size(before), size(peak))
                lines.append((stage, f"{count:,}", size((folder / "in.jsonl").stat().st_size), *figures))
    header = ("", "rows", "input", "seconds", "microseconds a row", "RAM before", "peak RAM")
    print_table(header, lines, f"A job whose engine answers at once, on {machine.probe().cpu}")


def _write_inputs(folder: Path, count: int) -> None:
    paragraphs = manual_paragraphs()
    with (folder / "in.jsonl").open("wb") as file:
        for number in range(count):
            # The ids come in no order, which is the hard case for an index.
            row = {
                "id": f"{number * 2654435761 % 2**32:08x}",
                "prompt": f"{number}. {paragraphs[number % len(paragraphs)]}",
            }
            file.write(msgspec.json.encode(row) + b"\n")
    model = gguf.GGUFWriter(folder / "model.gguf", "none")  # a job only takes its hash
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def _measure(folder: Path, count: int, earlier: int) -> tuple[float, int, int]:
    config = Config.load(None, {"model.source": folder / "model.gguf"})
    runner = Runner.of(_instant_engine(config))
    before, start = _peak_bytes(), time.perf_counter()
    with open_source(folder / "in.jsonl") as source, open_job(config, source, folder / "out.jsonl") as job:
        if job.summary.left:
            job.run(runner)
    if (job.summary.done, job.summary.earlier) != (count, earlier):
        raise StrataError(f"the job of {count} rows ended with {job.summary}")
    return time.perf_counter() - start, before, _peak_bytes()


def _instant_engine(config: Config) -> Engine:
    result = Result(
        text="word " * _ANSWER_TOKENS,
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

    spec = SimpleNamespace(slots=16, device=None, model_path=config.model.source)
    return cast(
        Engine, SimpleNamespace(config=config, spec=spec, submit=submit, together=contextlib.nullcontext)
    )


def _peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
