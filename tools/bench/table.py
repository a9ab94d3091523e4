"""Measures the table of the benchmarks page, row by row."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Config, InputError, StrataError, display
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.tools.bench import compare, launch, stand_in
from strata.tools.bench.peer import PeerPool, require_peer
from strata.tools.bench.report import check_writable, print_report
from strata.tools.bench.table_report import Line, print_lines, read_lines, write_lines


@dataclass(frozen=True)
class Row:
    setup: str
    kind: str | None  # of stand-in; None: the real model, without a GPU
    options: dict[str, Any] = field(default_factory=dict)  # of the comparison


_USUAL: dict[str, Any] = {"prompts": None, "decode": 128, "depth": 512}
_DECODE = {"prompts": [], "peer_layers": False}  # the first row shows how whole layers decode
_IN_12_GB = {"prompts": [4096], "vram_total": 12 * 10**9}
_LAUNCH_SHARE = 0.25

# In an order that lets a row use the peers of the one before.
ROWS = {
    "quarter": Row("30B stand-in, 25% in VRAM", stand_in.QWEN3),
    "six-cores": Row("30B stand-in, 25%, 6 cores", stand_in.QWEN3, {"cores": 6}),
    "eighth": Row("30B stand-in, 12.5% in VRAM", stand_in.QWEN3, {**_DECODE, "vram_share": 0.125}),
    "half": Row("30B stand-in, 50% in VRAM", stand_in.QWEN3, {**_DECODE, "vram_share": 0.5}),
    "deep": Row(
        "30B stand-in, 25%, depth of 32K", stand_in.QWEN3, {**_DECODE, "depth": 32768, "one_text": True}
    ),
    "all": Row("30B stand-in, all in VRAM", stand_in.QWEN3, {**_DECODE, "vram_share": 1}),
    "launch": Row("30B stand-in, 25% in VRAM", stand_in.QWEN3),
    "flash-next": Row("Flash-Next Q2_0 stand-in, 12 GB", "flash-next-q2_0", _IN_12_GB),
    "flash-next-iq2": Row("Flash-Next IQ2_XS stand-in, 12 GB", "flash-next-iq2_xs", _IN_12_GB),
    "cpu": Row("{model}, no GPU", None, {"prompts": [512], "overrides": {"device": []}}),
}


def run(folder: Path, names: Sequence[str], cpu_model: str | None, repeats: int, report: Path | None) -> None:
    """A row that fails does not stop the others. The report keeps the rows that are not measured now."""
    require_peer(optional=False)
    device = choose_device(Config.load())
    gpu = device.index if device else None
    rows = _chosen(names, gpu is not None, cpu_model is not None)
    if report:
        check_writable(report)
    lines = read_lines(report) if report and report.exists() else []
    failed = []
    with closing(_StandIns(folder)) as files, closing(PeerPool()) as pool:
        for name, row in rows.items():
            display.say(f"row {name}")
            try:
                if row.kind is None or row.kind != files.kind or name == "launch":
                    pool.close()
                if name == "launch" and row.kind and gpu is not None:
                    measured = [_launch_line(row, files.path(row.kind), gpu)]
                else:
                    model = str(files.path(row.kind) if row.kind else cpu_model)
                    measured = _compared_lines(name, row, model, repeats, pool)
            except StrataError as error:
                display.say(f"row {name} failed: {error}")
                failed.append(name)
                pool.close()
                continue
            print_lines(measured)
            sys.stdout.flush()
            lines = [line for line in lines if line.row != name] + measured
            lines = [
                line
                for key in dict.fromkeys([*ROWS, *(n.row for n in lines)])
                for line in lines
                if line.row == key
            ]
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


def _compared_lines(name: str, row: Row, model: str, repeats: int, pool: PeerPool) -> list[Line]:
    report = compare.run(compare.Options(model=model, repeats=repeats, **_USUAL | row.options), pool)
    print_report(report)
    if report.vram_total and (report.strata.vram_bytes or 0) > report.vram_total:
        raise StrataError("Strata held more VRAM than the total")
    return [
        Line(
            row=name,
            setup=row.setup.format(model=Path(report.model).stem),
            work=work,
            strata=verdict.strata,
            peer=verdict.peer,
            peer_setting=verdict.peer_setting.removeprefix("llama.cpp: "),
            hardware=f"{report.hardware}; {report.cores} cores",
        )
        for work, verdict in report.verdicts().items()
        if verdict.peer and verdict.peer_setting
    ]


def _launch_line(row: Row, model: Path, gpu: int) -> Line:
    found = machine.probe()
    strata = launch.time_strata(model, gpu, _LAUNCH_SHARE)
    peers = launch.time_peer(model, gpu, _LAUNCH_SHARE, compare.peer_threads(found, gpu))
    for setting, seconds in peers.items():
        print(f"llama.cpp's first token with {setting}: {seconds:.1f} s")
    best = min(peers, key=peers.__getitem__)
    return Line(
        row="launch",
        setup=row.setup,
        work="launch to first token",
        unit="s",
        strata=strata,
        peer=peers[best],
        peer_setting=best,
        hardware=f"{compare.hardware(found, gpu)}; {found.usable_cores} cores",
    )


class _StandIns:
    """Uses the stand-ins that the folder holds. One that it has to write lasts until another is needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: Path | None = None
        self.kind: str | None = None

    def path(self, kind: str) -> Path:
        path = self._folder / f"{kind}.gguf"
        if kind != self.kind:
            self.close()
        if not path.exists():
            with display.progress_bars() as progress:
                stand_in.write_stand_in(path, kind, progress)
            self._written = path
        elif not stand_in.is_whole(GgufFile(path), kind):
            raise InputError(f"{path} is not the whole stand-in {kind}; move it away")
        self.kind = kind
        return path

    def close(self) -> None:
        if self._written:
            with suppress(FileNotFoundError):
                os.truncate(self._written, 0)  # or a reader that awaits collection would keep its RAM
                self._written.unlink()
        self._written = None
