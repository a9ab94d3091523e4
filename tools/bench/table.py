"""Measures the table of the benchmarks page, row by row."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Config, InputError, StrataError, display
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.tools.bench import compare, hooks, launch, stand_in
from strata.tools.bench.peer import PeerPool, require_peer
from strata.tools.bench.report import Report, check_writable, print_report
from strata.tools.bench.stand_in_kinds import KINDS
from strata.tools.bench.table_report import Line, print_lines, read_lines, write_lines
from strata.tools.bench.table_rows import FLASH_NEXT, ROWS, Row
from strata.tools.bench.workload import Figure

_USUAL: dict[str, Any] = {"decode": 128, "depth": 512}
_LAUNCH_SHARE = 0.25
_UNSCALED_VRAM = 2 * 10**9  # CUDA's own, and a prompt's buffers, which do not shrink with the layers


@dataclass(frozen=True, kw_only=True)
class Options:
    folder: Path
    rows: Sequence[str]  # none: all that can run
    cpu_model: str | None
    repeats: int
    report: Path | None
    peer: bool
    peer_avx2: Path | None  # its CPU library for the rows that keep to AVX2
    overrides: dict[str, object]


def run(options: Options) -> None:
    """A row that fails does not stop the others. The report keeps the rows that are not measured now."""
    device, report = choose_device(Config.load()), options.report
    gpu = device.index if device else None
    rows = _chosen(options.rows, gpu is not None, options.cpu_model is not None)
    if any(_has_peer(row, options) for row in rows.values()):
        require_peer()
    if report:
        check_writable(report)
    lines = read_lines(report) if report and report.exists() else []
    failed = []
    with closing(_StandIns(options.folder)) as files, closing(PeerPool()) as pool:
        for name, row in rows.items():
            display.say(f"row {name}")
            start = time.monotonic()
            try:
                if row.kind != files.kind or name == "launch" or not (row.kind and _has_peer(row, options)):
                    pool.close()
                model = str(files.path(row.kind, row.layers) if row.kind else options.cpu_model)
                if name == "launch" and gpu is not None:
                    measured = [_launch_line(row, Path(model), gpu, options.peer)]
                else:
                    measured = _compared_lines(name, row, _comparison(row, model, options), pool)
            except StrataError as error:
                display.say(f"row {name} failed: {error}")
                failed.append(name)
                pool.close()
                continue
            display.say(f"row {name} took {time.monotonic() - start:.0f} s")
            print_lines(measured)
            sys.stdout.flush()
            lines = [line for line in lines if line.row != name] + measured
            order = list(dict.fromkeys([*ROWS, *(line.row for line in lines)]))
            lines.sort(key=lambda line: order.index(line.row))
            if report:
                write_lines(report, lines)
    if len({line.row for line in lines}) > 1:
        print_lines(lines)
    if failed:
        raise StrataError(f"these rows failed: {', '.join(failed)}")


def _chosen(names: Sequence[str], has_gpu: bool, has_model: bool) -> dict[str, Row]:
    possible = {name: row for name, row in ROWS.items() if (has_gpu if row.kind else has_model)}
    for name in names:
        if name not in ROWS:
            raise InputError(f"there is no row {name!r}; the rows are {', '.join(ROWS)}")
        if name not in possible:
            raise InputError(f"the row {name} needs {'a GPU' if ROWS[name].kind else '--cpu-model'}")
    if not possible:
        raise InputError("without a GPU only the row cpu can be measured, and it needs --cpu-model")
    return {name: row for name, row in possible.items() if name in names or not names}


def _has_peer(row: Row, options: Options) -> bool:
    return options.peer and row.options.get("peer", True) and not (row.card or row.right_drafts)


def _comparison(row: Row, model: str, options: Options) -> compare.Options:
    chosen = compare.Options(model=model, repeats=options.repeats, **_USUAL | row.options)
    total = chosen.vram_total
    if total and row.kind and row.layers:
        unscaled = _UNSCALED_VRAM + GgufFile(Path(model)).tensors["output.weight"].nbytes
        total = unscaled + (total - unscaled) * row.layers // KINDS[row.kind].config.num_hidden_layers
    return replace(
        chosen,
        vram_total=total,
        peer=_has_peer(row, options),
        peer_library=options.peer_avx2 if row.avx2 else None,
        overrides=chosen.overrides | ({"cpu.isa": "avx2"} if row.avx2 else {}) | options.overrides,
    )


def _compared_lines(name: str, row: Row, options: compare.Options, pool: PeerPool) -> list[Line]:
    card = {"card": row.card} if row.card else {}
    with hooks.in_workers(**card):
        lines = _lines(name, row, _compare(options, pool))
    if row.right_drafts:
        with hooks.in_workers(**card, drafts={"right": row.right_drafts}):
            drafting = replace(options, overrides=options.overrides | {"speculation.drafter": "mtp"})
            report = _compare(drafting, pool)
        (plain,), (line,), drafts = lines, _lines(name, row, report), report.strata_statistics.drafts
        gain = line.strata / plain.strata
        print(f"{drafts.accepted} of {drafts.offered} drafts accepted: {gain:.2f}x as fast")
        line.work = f"decode, MTP drafts {row.right_drafts:.0%} right"
        lines.append(line)
    return lines


def _compare(options: compare.Options, pool: PeerPool) -> Report:
    report = compare.run(options, pool)
    print_report(report)
    if report.vram_total and (report.strata.vram_bytes or 0) > report.vram_total:
        raise StrataError("Strata held more VRAM than the total")
    return report


def _lines(name: str, row: Row, report: Report) -> list[Line]:
    fetched = {
        Figure(length).name: each.fetched_bytes for length, each in report.strata_prompt_traffic.items()
    }
    return [
        Line(
            row=name,
            setup=row.setup.format(model=Path(report.model).stem),
            work=work,
            strata=verdict.strata,
            peer=verdict.peer,
            peer_setting=(verdict.peer_setting or "").removeprefix("llama.cpp: "),
            hardware=f"{report.hardware}; {report.cores} cores",
            fetched_bytes=fetched.get(work),
            expert_bytes=report.strata_statistics.expert_bytes,
        )
        for work, verdict in report.verdicts().items()
    ]


def _launch_line(row: Row, model: Path, gpu: int, has_peer: bool) -> Line:
    found = machine.probe()
    strata = launch.time_strata(model, gpu, _LAUNCH_SHARE)
    peers = launch.time_peer(model, gpu, _LAUNCH_SHARE, compare.peer_threads(found, gpu)) if has_peer else {}
    for setting, seconds in peers.items():
        print(f"llama.cpp's first token with {setting}: {seconds:.1f} s")
    best = min(peers, key=peers.__getitem__, default="")
    return Line(
        row="launch",
        setup=row.setup,
        work="launch to first token",
        unit="s",
        strata=strata,
        peer=peers.get(best),
        peer_setting=best,
        hardware=f"{compare.hardware(found, gpu)}; {found.usable_cores} cores",
    )


class _StandIns:
    """Uses the stand-ins that the folder holds. One that it has to write lasts until another is needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: Path | None = None
        self.kind: str | None = None

    def path(self, kind: str, layers: int | None = None) -> Path:
        path = self._folder / (f"{kind}-{layers}-layers.gguf" if layers else f"{kind}.gguf")
        mtp = kind == FLASH_NEXT  # one file serves all its rows, as neither side loads that layer unasked
        if path != self._written:
            self.close()
        if not path.exists():
            with display.progress_bars() as progress:
                stand_in.write_stand_in(path, kind, progress, layers=layers, mtp=mtp)
            self._written = path
        elif not stand_in.is_current(GgufFile(path), kind, layers, mtp):
            raise InputError(f"{path} is not the stand-in that this version would write; move it away")
        self.kind = kind
        return path

    def close(self) -> None:
        if self._written:
            with suppress(FileNotFoundError):
                os.truncate(self._written, 0)  # or a reader that awaits collection would keep its RAM
                self._written.unlink()
        self._written = None
