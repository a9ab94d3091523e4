"""`strata bench`. Each command imports what it needs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from strata.tools.bench.server import server

app = typer.Typer(help="Measure Strata, beside llama.cpp.", no_args_is_help=True)
app.command()(server)


@app.command("stand-in")
def stand_in(
    path: Annotated[Path, typer.Argument(dir_okay=False, help="The GGUF file to write.")],
    kind: Annotated[
        str,
        typer.Option(
            help="qwen3-30b, flash-next-q2_0, flash-next-iq2_xs, gpt-oss-120b, glm-4.5-air, glm-4.7-flash, "
            "glm-5.3-flash, minimax-m2 or gemma-4-26b."
        ),
    ] = "qwen3-30b",
    layers: Annotated[
        int | None, typer.Option(min=1, max=1024, show_default="the model's", help="Layers.")
    ] = None,
    vocab: Annotated[
        int | None, typer.Option(min=2048, show_default="the model's", help="Tokens in the vocabulary.")
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=10, max=1024, show_default="the model's", help="Experts in a layer.")
    ] = None,
    mtp: Annotated[bool, typer.Option("--mtp", help="Add the model's MTP layer.")] = False,
) -> None:
    """Write a model with a large one's shapes and types, random weights and realistic routing."""
    from strata.pipeline.display import progress_bars
    from strata.tools.bench.stand_in import write_stand_in

    with progress_bars() as progress:
        write_stand_in(path, kind, progress, layers=layers, vocabulary=vocab, experts=experts, mtp=mtp)


@app.command()
def compare(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    prompt: Annotated[
        list[int] | None,
        typer.Option(
            min=1, show_default="150 and 512; on a GPU also 4096", help="A prompt size to time; repeatable."
        ),
    ] = None,
    decode: Annotated[int, typer.Option(min=0, help="Tokens to decode; 0 times prompts alone.")] = 256,
    depth: Annotated[int, typer.Option(min=1, help="Prompt tokens before the decode.")] = 512,
    requests: Annotated[int, typer.Option(min=1, max=64, help="Decode so many distant prompts at once.")] = 1,
    repeats: Annotated[int, typer.Option(min=3, help="Timed rounds, after one to warm up.")] = 3,
    vram_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share of the experts that each side keeps on the GPU.")
    ] = 0.25,
    vram: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="In place of a share: all the VRAM that a side may hold."),
    ] = None,
    cores: Annotated[
        int | None, typer.Option(min=1, show_default="all", help="Confine both sides to the same cores.")
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, show_default="Python's manual", help="Text for prompts."),
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time llama.cpp too.")] = True,
    peer_threads: Annotated[
        int | None, typer.Option(min=1, show_default="by cores", help="llama.cpp's threads.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config; device=[] uses no GPU."),
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write every run's figures here.")] = None,
) -> None:
    """Time Strata and llama.cpp in turns, on the same file, token ids, cores and share of VRAM."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.compare import Options, run
    from strata.tools.bench.report import check_writable, print_report, write_json
    from strata.tools.bench.vram_limit import parse_total

    if json:
        check_writable(json)
    options = Options(
        model=model,
        prompts=prompt or None,
        decode=decode,
        depth=depth,
        requests=requests,
        repeats=repeats,
        vram_share=vram_share,
        vram_total=None if vram is None else parse_total(vram),
        cores=cores,
        text=text,
        peer=peer,
        peer_threads=peer_threads,
        overrides=dict(map(parse_override, overrides or [])),
    )
    report = run(options)
    print_report(report)
    if json:
        write_json(report, json)


@app.command()
def disk(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Hold all available RAM but this, for both sides.")
    ] = None,
    vram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="All the VRAM that Strata may hold.")
    ] = None,
    prompt: Annotated[int, typer.Option(min=0, help="The size of the prompt to time; 0 for none.")] = 4096,
    decode: Annotated[int, typer.Option(min=0, help="Tokens to decode; 0 for none.")] = 64,
    depth: Annotated[int, typer.Option(min=1, help="Prompt tokens before the decode.")] = 64,
    first_prompt: Annotated[int, typer.Option(min=1, help="Prompt tokens before the first token.")] = 150,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each figure.")] = 3,
    seconds: Annotated[
        float,
        typer.Option(
            min=0.001, max=1e6, help="The time for each figure on each side. Slow runs are cut short."
        ),
    ] = 120,
    cores: Annotated[
        int | None, typer.Option(min=1, show_default="all", help="Confine both sides to the same cores.")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time llama.cpp too, with its mapped file.")] = True,
    peer_cache: Annotated[
        bool, typer.Option(help="On a GPU, time its expert cache as well as whole layers there.")
    ] = True,
    peer_library: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Another build of its libggml-cpu.so.")
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write every run's figures here.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time the first token from a cold disk, then decode and a prompt, with less RAM than the model needs."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.disk import Options, run
    from strata.tools.bench.vram_limit import parse_total

    options = Options(
        model=model,
        ram=None if ram is None else parse_total(ram, "--ram"),
        vram=None if vram is None else parse_total(vram),
        prompt=prompt,
        decode=decode,
        depth=depth,
        first_prompt=first_prompt,
        repeats=repeats,
        seconds=seconds,
        cores=cores,
        peer=peer,
        peer_cache=peer_cache,
        peer_library=peer_library,
        json=json,
        overrides=dict(map(parse_override, overrides or [])),
    )
    run(options)


@app.command()
def table(
    folder: Annotated[
        Path, typer.Argument(file_okay=False, help="Where the stand-ins lie or are written: 40 GB.")
    ],
    row: Annotated[
        list[str] | None,
        typer.Option(
            show_default="all that can run here",
            help="A row of docs/benchmarks.md, such as desktop-30b; repeatable.",
        ),
    ] = None,
    cpu_model: Annotated[str | None, typer.Option(help="The model for the row without a GPU.")] = None,
    repeats: Annotated[int, typer.Option(min=3, help="Timed rounds, after one to warm up.")] = 3,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The report to write, or to add these rows to.")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time llama.cpp too.")] = True,
    peer_avx2: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            show_default="its own build",
            help="llama.cpp's libggml-cpu.so built for AVX2, for the rows that keep Strata to AVX2.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Measure the headline table beside llama.cpp, and print each row as it is done."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.table import Options, run

    options = Options(
        folder=folder,
        rows=row or [],
        cpu_model=cpu_model,
        repeats=repeats,
        report=json,
        peer=peer,
        peer_avx2=peer_avx2,
        overrides=dict(map(parse_override, overrides or [])),
    )
    run(options)


@app.command()
def chart(
    report: Annotated[Path, typer.Argument(dir_okay=False, help="A report of `strata bench table`.")],
    path: Annotated[Path, typer.Argument(dir_okay=False, help="The SVG file to write.")],
    row: Annotated[
        list[str] | None, typer.Option(show_default="all", help="A row to draw; repeatable.")
    ] = None,
) -> None:
    """Draw a table's speed ratios."""
    from strata.tools.bench.chart import write_chart
    from strata.tools.bench.table_report import read_lines

    lines = read_lines(report)
    write_chart([line for name in row for line in lines if line.row == name] if row else lines, path)


@app.command()
def windows(
    model: Annotated[str, typer.Argument(help="A stand-in.")],
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps of each size.")] = 20,
    vram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="All the VRAM that Strata may hold.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time decode steps of 1, 2, 4 and 6 rows of one request, as checking drafts takes."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.vram_limit import parse_total
    from strata.tools.bench.windows import run

    run(
        model,
        dict(map(parse_override, overrides or [])),
        repeats,
        None if vram is None else parse_total(vram),
    )


@app.command()
def batch(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    prompts: Annotated[int, typer.Option(min=1, help="Rows of the job.")] = 256,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            show_default="passages of Python's manual to explain; 64 for a stand-in",
            help="Make each row so many tokens from a different place in the text.",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest completion.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds, after a short one to warm up.")] = 3,
    vram_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share of the experts that each side keeps on the GPU.")
    ] = 0.25,
    cores: Annotated[
        int | None, typer.Option(min=1, show_default="all", help="Confine both sides to the same cores.")
    ] = None,
    peer: Annotated[bool, typer.Option(help="Time llama.cpp too.")] = True,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time a batch job against one request's decode, and in turns with llama.cpp's parallel sequences."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.batch import Options, run

    changes = dict(map(parse_override, overrides or []))
    run(
        Options(
            model=model,
            prompts=prompts,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            repeats=repeats,
            vram_share=vram_share,
            cores=cores,
            peer=peer,
            overrides=changes,
        )
    )


@app.command()
def rows(
    counts: Annotated[
        list[int] | None, typer.Argument(min=1, show_default="100000 1000000", help="The sizes of the jobs.")
    ] = None,
    suffix: Annotated[str, typer.Option("--format", help="The output: csv, xlsx, parquet or jsonl.")] = "csv",
) -> None:
    """Measure the time and memory that a batch job needs beside its engine."""
    from strata.tools.bench.machinery import run

    run(counts or [100_000, 1_000_000], suffix)


@app.command("row-cost")
def row_cost(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id; a small one shows most.")],
    counts: Annotated[
        list[int] | None, typer.Argument(min=1, show_default="3000 30000", help="The sizes of the jobs.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Measure what a short row costs in a small job and in a large one, with the engine running."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.row_cost import run

    run(model, counts or [3000, 30_000], dict(map(parse_override, overrides or [])))


@app.command()
def types(
    isa: Annotated[str, typer.Option(help="auto, avx512, avxvnni, avx2 or portable.")] = "auto",
    mib: Annotated[int, typer.Option(min=32, max=16384, help="MiB to read; well above the caches.")] = 1024,
) -> None:
    """Time the CPU's expert kernel for each weight type, beside the RAM's limit."""
    from strata.tools.bench.types import run

    run(isa, mib)


@app.command()
def eviction(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, show_default="Python's manual", help="The text to read."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=16, max=8192, help="The most tokens of it.")] = 2048,
) -> None:
    """Replay a model's routing under several eviction rules, beside the optimal one."""
    from strata.tools.bench.eviction import run

    run(model, text, tokens)


@app.command()
def plan() -> None:
    """Time the planner on batches of several sizes."""
    from strata.tools.bench.plan import run

    run()


@app.command()
def exchange(
    reports: Annotated[
        list[Path] | None, typer.Argument(help="Files from `strata run --report`, whose phases are replayed.")
    ] = None,
    transfers: Annotated[
        int, typer.Option(min=1000, max=10**7, help="Time phases of 1000, 10000, ... up to this size.")
    ] = 10**6,
) -> None:
    """Compare the transfer scheduler's policies with the lower bound, and time it."""
    from strata.tools.bench.exchange import run

    run(reports or [], transfers)


@app.command()
def speculation(
    model: Annotated[str, typer.Argument(help="A real chat model: a .gguf file, a folder or a hub id.")],
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds.")] = 6,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time decoding with the drafter and without, on code edits, quoting and free prose."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.speculation import run

    run({"model.source": model, **dict(map(parse_override, overrides or []))}, repeats)


@app.command()
def context(
    model: Annotated[str, typer.Argument(help="A .gguf file, a folder or a hub id.")],
    depth: Annotated[
        list[int] | None,
        typer.Option(min=1, show_default="3000, 10000 and 28000", help="A context to build; repeatable."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change Strata's config.")
    ] = None,
) -> None:
    """Time the prefill of a long context, decoding after it, and adding short turns to it."""
    from strata.pipeline.config import parse_override
    from strata.tools.bench.context import run

    run({"model.source": model, **dict(map(parse_override, overrides or []))}, depth or [3000, 10000, 28000])
