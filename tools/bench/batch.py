"""Times a batch job through Strata, against one request's decode and llama.cpp's parallel sequences."""

import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Config, Engine, InputError, StrataError
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, Summary, find_model, open_job
from strata.pipeline.display import say
from strata.pipeline.launch.devices import choose_device
from strata.shm.sizes import size
from strata.tools.bench import resources, stand_in
from strata.tools.bench.compare import hardware
from strata.tools.bench.parallel_peer import ParallelPeer, Tokens
from strata.tools.bench.peer import require_peer
from strata.tools.bench.workload import Figure, FreshPrompts, manual_paragraphs, source_ids
from strata.tools.tables import percent, print_table
from strata.workers.messages import Phase, Statistics

_STAND_IN_PROMPT = 64
_WARM_UP_TOKENS = 4
_LONE = Figure(prompt=64, decode=256)
_LONE_RUNS = 3
_SETTLE_S = 0.1  # for the last side's threads to stop spinning


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    prompts: int
    prompt_tokens: int | None  # None: passages of Python's manual, in the model's chat template
    max_tokens: int
    repeats: int
    vram_share: float
    cores: int | None
    peer: bool
    overrides: dict[str, object]


def run(options: Options) -> None:
    if options.peer:
        require_peer()
    config = _config(options)
    file, device = GgufFile(find_model(config)), choose_device(config)
    gpu = device.index if device and device.is_gpu else None
    warm_up, *rounds = _rounds(file, options)
    longest = max(map(len, itertools.chain(warm_up, *rounds))) + options.max_tokens
    sized: dict[str, object] = (
        {"model.context": max(longest, _LONE.context)} if config.model.context == "auto" else {}
    )
    if device:
        sized |= {"device.0.index": device.index, "device.0.expert_cache": f"{100 * options.vram_share:f}%"}
    with resources.confined(options.cores), ExitStack() as running:
        peer = None
        if options.peer:  # it loads meanwhile
            peer = running.enter_context(closing(ParallelPeer(file, gpu, options.vram_share, longest)))
        engine = running.enter_context(Engine(config, sized, batch_job=True))
        if peer:
            peer.finish_loading()
        say("warming up")
        lone_rate = _lone_decode_rate(engine, file, min(_LONE.decode, 4 * options.max_tokens))
        say(f"one request decodes {lone_rate:,.0f} tokens/s")
        _, completions, _ = time_job(engine, warm_up, min(_WARM_UP_TOKENS, options.max_tokens))
        if peer:
            peer.choose_setting(warm_up, completions)

        ours, theirs = [], []
        for number, prompts in enumerate(rounds, start=1):
            before = engine.statistics()
            seconds, completions, summary = time_job(engine, prompts, options.max_tokens)
            ours.append(seconds)
            say(f"round {number} of {len(rounds)}: Strata takes {seconds:.1f} s")
            if peer:
                time.sleep(_SETTLE_S)
                theirs.append(peer.time(prompts, completions))
        after = engine.statistics()
        print(f"Model:     {file.paths[0]}")
        print(f"Hardware:  {hardware(engine.machine, gpu)}; {engine.machine.usable_cores} cores")
        print(f"Strata:    {engine.health().description}, {engine.spec.slots} slots")
        print(f"Memory:    {', '.join(f'{use} {size(count)}' for use, count in after.device_memory.items())}")
        if peer:
            print(f"llama.cpp: {peer.description}")
    print(
        f"Last job:  {options.prompts} prompts of {summary.prompt_tokens:,} tokens "
        f"({summary.cached_tokens:,} cached), and {summary.completion_tokens:,} generated\n"
    )
    _print_results(ours, theirs, summary.completion_tokens / ours[-1], lone_rate)
    _print_steps(before, after, ours[-1])


def time_job(engine: Engine, prompts: Tokens, max_tokens: int) -> tuple[float, Tokens, Summary]:
    """The whole job, from its file of prompts to its last synced row. Also returns the completions."""
    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        records = [{"prompt": prompt, "max_tokens": max_tokens} for prompt in prompts]
        rows.write_bytes(msgspec.json.Encoder().encode_lines(records))
        runner = replace(Runner.of(engine), model_hash="unused")  # hashing is part of loading the model
        time.sleep(_SETTLE_S)
        start = time.perf_counter()
        with open_source(rows) as source, open_job(engine.config, source, output) as job:
            job.run(runner)
        seconds = time.perf_counter() - start
        results = sorted(msgspec.json.Decoder().decode_lines(output.read_bytes()), key=lambda row: row["id"])
    if errors := [row["error"]["message"] for row in results if "error" in row]:
        raise StrataError(f"{len(errors)} rows failed: {errors[0]}")
    return seconds, [row["tokens"] for row in results], job.summary


def _config(options: Options) -> Config:
    """Greedy and without speculation, as the peer runs."""
    if fixed := [
        key
        for key in options.overrides
        if key.startswith(("model.source", "sampling")) or "expert_cache" in key
    ]:
        raise InputError(f"both sides run MODEL greedily with --vram-share, so {fixed[0]} cannot be set")
    base = {
        "model.source": options.model,
        "sampling.temperature": 0,
        "speculation.drafter": "none",
        "planner.remember": False,
    }
    return Config.load(None, base | options.overrides)


def _rounds(file: GgufFile, options: Options) -> list[Tokens]:
    """The prompts of the warm-up and of each round. No round finds another's in the prefix cache."""
    count, rounds = options.prompts, range(options.repeats + 1)
    if length := options.prompt_tokens or (_STAND_IN_PROMPT if stand_in.is_stand_in(file) else None):
        ids, figure = source_ids(file, None), Figure(length, options.max_tokens)
        stretches = (ids[len(ids) * row // count : len(ids) * (row + 1) // count] for row in range(count))
        sources = [FreshPrompts(stretch, [figure], len(rounds)) for stretch in stretches]
        return [[source.take(figure) for source in sources] for _ in rounds]
    paragraphs, tokenizer = manual_paragraphs(), Tokenizer(file)
    if count > len(paragraphs):
        raise InputError(f"--prompts is {count}, and Python's manual gives {len(paragraphs)}")
    task = "Task {}. Explain this passage of Python's manual in two sentences.\n\n{}"
    return [
        [
            tokenizer.encode_chat([{"role": "user", "content": task.format(number, paragraph)}])
            for paragraph in paragraphs[:: len(paragraphs) // count][:count]
        ]
        for number in rounds
    ]


def _lone_decode_rate(engine: Engine, file: GgufFile, tokens: int) -> float:
    prompts, rates = FreshPrompts(source_ids(file, None)[1:], [_LONE], _LONE_RUNS + 1), []
    for _ in range(_LONE_RUNS + 1):
        before = engine.statistics().decode
        engine.generate(prompts.take(_LONE), max_tokens=tokens + 1, ignore_eos=True)
        after = engine.statistics().decode
        rates.append((after.tokens - before.tokens) / (after.seconds - before.seconds))
    return statistics.median(rates[1:])


def _print_results(ours: list[float], theirs: list[float], job_rate: float, lone_rate: float) -> None:
    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"

    lines = [("Strata", spread(ours))]
    if theirs:
        ratio = statistics.median(theirs) / statistics.median(ours)
        lines += [("llama.cpp", spread(theirs)), ("llama.cpp / Strata", f"{ratio:.2f}x")]
    print_table(("", "seconds"), lines, f"The median of {len(ours)} runs, and their range")
    rates = [
        ("the last job, prompts included", f"{job_rate:,.0f}"),
        ("one request's decode", f"{lone_rate:,.0f}"),
    ]
    print_table(("", "generated tokens/s"), [*rates, ("job / one request", f"{job_rate / lone_rate:.2f}x")])


def _print_steps(before: Statistics, after: Statistics, job_seconds: float) -> None:
    """The link and the CPU work at the same time, so the less busy of them shows what could be gained."""

    def line(name: str, old: Phase, new: Phase) -> list[str]:
        steps, seconds = new.rounds - old.rounds, new.seconds - old.seconds
        lookups = [
            b - a for a, b in zip(*map(msgspec.structs.astuple, (old.lookups, new.lookups)), strict=True)
        ]
        busy = [new.milliseconds[key] - old.milliseconds[key] for key in ("fetch", "run", "gpu_wait")]
        return [
            name,
            f"{seconds:.2f}",
            str(steps),
            f"{(new.rows - old.rows) / max(steps, 1):.0f}",
            f"{1e3 * seconds / max(steps, 1):.1f}",
            *(percent(milliseconds, 1e3 * seconds) for milliseconds in busy),
            " / ".join(percent(count, sum(lookups)) for count in (lookups[0], *lookups[2:4])),
        ]

    in_steps = after.prompt.seconds + after.decode.seconds - before.prompt.seconds - before.decode.seconds
    header = (
        "",
        "seconds",
        "steps",
        "rows each",
        "ms each",
        "link busy",
        "CPU busy",
        "GPU waits",
        "hits / PCIe / CPU",
    )
    lines = [
        line("with prefill", before.prompt, after.prompt),
        line("decode only", before.decode, after.decode),
    ]
    print_table(header, [*lines, ["between steps", f"{job_seconds - in_steps:.2f}"]], "The last job's steps")
