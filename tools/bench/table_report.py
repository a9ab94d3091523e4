"""The figures of `strata bench table`, and the file that collects them."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.tools.tables import print_table


class Line(Struct, kw_only=True):
    row: str
    setup: str
    work: str
    unit: Literal["tok/s", "s"] = "tok/s"
    strata: float
    peer: float | None  # None: the row has no figure of llama.cpp
    peer_setting: str
    hardware: str
    fetched_bytes: int | None = None  # of experts, that crossed the link for Strata's last prompt
    expert_bytes: int | None = None  # of all experts

    @property
    def ratio(self) -> float | None:
        """How many times as fast Strata is."""
        if self.peer is None:
            return None
        return self.strata / self.peer if self.unit == "tok/s" else self.peer / self.strata


class TableReport(Struct):
    format: Literal["strata-bench-table"]
    version: Literal[1]
    lines: list[Line]


def read_lines(path: Path) -> list[Line]:
    try:
        lines = msgspec.json.decode(path.read_bytes(), type=TableReport).lines
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a report of `strata bench table`: {error}") from None
    if not all(line.strata > 0 and (line.peer is None or line.peer > 0) for line in lines):
        raise InputError(f"{path} holds a figure that is not above zero")
    return lines


def write_lines(path: Path, lines: list[Line]) -> None:
    content = msgspec.json.encode(TableReport("strata-bench-table", 1, lines))
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(msgspec.json.format(content) + b"\n")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def print_lines(lines: list[Line]) -> None:
    header = ("setup", "work", "Strata", "llama.cpp", "unit", "speed ratio", "llama.cpp's best setting")
    cells = [
        (n.setup, n.work + _traffic(n), f"{n.strata:,.1f}", peer, n.unit, ratio, n.peer_setting)
        for n in lines
        for peer, ratio in [(f"{n.peer:,.1f}", f"{n.ratio:.2f}x") if n.peer else ("-", "-")]
    ]
    print_table(header, cells, " and ".join(dict.fromkeys(line.hardware for line in lines)))


def _traffic(line: Line) -> str:
    if not line.fetched_bytes or not line.expert_bytes:
        return ""
    return f" (fetched {size(line.fetched_bytes)} of {size(line.expert_bytes)})"
