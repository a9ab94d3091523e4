"""Times a batch job through Strata, and the same tokens through llama.cpp with parallel sequences."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline import Config, Engine, InputError, StrataError
from strata.pipeline.batch.inputs.sources import open_source
from strata.pipeline.batch.job import Runner, Summary, find_model, open_job
from strata.pipeline.display import say
from strata.tools.bench import resources
from strata.tools.bench.peer import Peer, require_peer
from strata.tools.bench.peer_messages import Close, Load, Setting, TimeBatch
from strata.tools.bench.workload import manual_paragraphs
from strata.tools.tables import print_table

Tokens = list[list[int]]

_TRIAL_PROMPTS = 64
_FIRST_SETTING = Setting(name="", ubatch=512, flash_attention=True, sequences=32, unified=True)
_CHANGES = ({"flash_attention": False}, {"unified": False}, {"sequences": 64}, {"sequences": 16})
_SETTLE_S = 0.1  # for the last side's threads to stop spinning


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    prompts: int
    max_tokens: int
    repeats: int
    cores: int | None
    peer: bool
    overrides: dict[str, object]


def run(options: Options) -> None:
    if options.peer:
        require_peer()
    config = _config(options)
    path = find_model(config)
    warm_up, *rounds = _rounds(Tokenizer(GgufFile(path)), options)
    with resources.confined(options.cores), ExitStack() as running:
        engine = running.enter_context(Engine(config))
        say("warming up")
        _, answers, _ = _time_strata(engine, warm_up)
        peer, setting = None, _FIRST_SETTING
        if options.peer:
            longest = max(map(len, itertools.chain(warm_up, *rounds))) + options.max_tokens
            load = Load(
                path=str(path), gpu=None, cpu_layers=0, threads=engine.machine.usable_cores, context=longest
            )
            peer = running.enter_context(closing(Peer(load, [])))
            version = peer.finish_loading()
            setting = _best_setting(peer, warm_up, answers)
        ours, theirs = [], []
        for number, prompts in enumerate(rounds, start=1):
            seconds, answers, summary = _time_strata(engine, prompts)
            ours.append(seconds)
            if peer:
                time.sleep(_SETTLE_S)
                theirs.append(peer.ask(TimeBatch(setting.name, prompts, answers)).seconds)
            say(
                f"round {number} of {len(rounds)}: "
                + " against ".join(f"{s:.1f} s" for s in ours[-1:] + theirs[-1:])
            )
        print(f"Model:     {path}")
        print(f"Hardware:  {engine.machine.cpu}; {engine.machine.usable_cores} cores")
        print(f"Strata:    {engine.health().description}, {engine.spec.slots} slots")
    if theirs:
        print(f"llama.cpp: {version}, {setting.name}")
    print(
        f"Last job:  {options.prompts} prompts of {summary.prompt_tokens:,} tokens "
        f"({summary.cached_tokens:,} cached), and {summary.completion_tokens:,} generated\n"
    )
    lines = [("Strata", _spread(ours))]
    if theirs:
        ratio = statistics.median(theirs) / statistics.median(ours)
        lines += [("llama.cpp", _spread(theirs)), ("llama.cpp / Strata", f"{ratio:.2f}x")]
    print_table(("", "seconds"), lines, f"The median of {len(ours)} runs, and their range")


def _config(options: Options) -> Config:
    """No speculation, as the peer runs, unless the overrides say otherwise."""
    if fixed := [key for key in options.overrides if key.startswith(("model.source", "device", "sampling"))]:
        raise InputError(f"both sides run MODEL greedily on the CPU, so {fixed[0]} cannot be set")
    base = {"model.source": options.model, "device": [], "sampling.max_tokens": options.max_tokens}
    return Config.load(None, base | {"speculation.drafter": "none"} | options.overrides)


def _rounds(tokenizer: Tokenizer, options: Options) -> Iterator[Tokens]:
    """Each round opens its prompts with its own number, so that no cache holds more than the template."""
    paragraphs = manual_paragraphs()
    if options.prompts > len(paragraphs):
        raise InputError(f"--prompts is {options.prompts}, and Python's manual gives {len(paragraphs)}")
    for number in range(options.repeats + 1):
        count = options.prompts if number else min(options.prompts, _TRIAL_PROMPTS)
        texts = (
            f"Task {number}. Explain this passage of Python's manual in two sentences.\n\n{paragraph}"
            for paragraph in paragraphs[:: len(paragraphs) // count][:count]
        )
        yield [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]


def _time_strata(engine: Engine, prompts: Tokens) -> tuple[float, Tokens, Summary]:
    """The whole job, from its file of prompts to its last synced row."""
    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows.write_bytes(msgspec.json.Encoder().encode_lines([{"prompt": prompt} for prompt in prompts]))
        time.sleep(_SETTLE_S)
        start = time.perf_counter()
        with open_source(rows) as source, open_job(engine.config, source, output) as job:
            job.run(Runner.of(engine))
        seconds = time.perf_counter() - start
        results = sorted(msgspec.json.Decoder().decode_lines(output.read_bytes()), key=lambda row: row["id"])
    if errors := [row["error"]["message"] for row in results if "error" in row]:
        raise StrataError(f"{len(errors)} rows failed: {errors[0]}")
    return seconds, [row["tokens"] for row in results], job.summary


def _best_setting(peer: Peer, prompts: Tokens, answers: Tokens) -> Setting:
    """Changes one thing at a time, and keeps what helps. The winner is left open."""

    def trial(setting: Setting, count: int = len(prompts)) -> float:
        peer.ask(setting)
        seconds = peer.ask(TimeBatch(setting.name, prompts[:count], answers[:count])).seconds
        peer.ask(Close(setting.name))
        return seconds

    trial(_FIRST_SETTING, count=2)  # reads the weights in
    best, shortest = _FIRST_SETTING, float("inf")
    for change in ({}, *_CHANGES):
        setting = msgspec.structs.replace(best, **change)
        flash, cache = (
            "on" if setting.flash_attention else "off",
            "one KV cache" if setting.unified else "a KV cache each",
        )
        setting = msgspec.structs.replace(
            setting, name=f"{setting.sequences} sequences, {cache}, flash attention {flash}"
        )
        seconds = trial(setting)
        say(f"llama.cpp takes {seconds:.1f} s for {len(prompts)} prompts with {setting.name}")
        if seconds < shortest:
            best, shortest = setting, seconds
    peer.ask(best)
    return best


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
