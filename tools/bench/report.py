"""The outcome of a comparison, as tables and as JSON."""

import os
import statistics
from pathlib import Path

import msgspec
from msgspec import Struct

from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.tools.tables import TIERS, percent, print_table
from strata.workers.messages import Statistics


class Side(Struct, kw_only=True):
    """Strata, or the peer with one setting."""

    name: str
    rates: dict[str, list[float]] = {}  # by figure, each round's tokens per second
    vram_bytes: int | None = None

    def median(self, figure: str) -> float:
        return statistics.median(self.rates[figure])


class PromptTraffic(Struct):
    batches: int
    fetched_bytes: int  # of experts, over the link


class Verdict(Struct, kw_only=True):
    strata: float
    peer: float | None = None
    ratio: float | None = None
    peer_setting: str | None = None


class Report(Struct, kw_only=True):
    model: str
    file_bytes: int
    hardware: str
    cores: int
    vram_share: float | None
    vram_total: int | None = None  # that each side may hold, in place of a share
    requests: int = 1
    decode_tokens: int
    decode_depth: int
    strata: Side
    strata_setup: str
    strata_ram_bytes: dict[str, int]  # PSS, by process
    strata_decode_lookups: list[int]  # by tier, in the timed rounds
    strata_prompt_traffic: dict[int, PromptTraffic] = {}  # by length, in the last round
    strata_statistics: Statistics  # with the warm-up
    peer_setup: str | None
    peers: list[Side]

    def verdicts(self) -> dict[str, Verdict]:
        """Each figure's medians, where the peer has its best setting for that figure."""
        verdicts = {}
        for figure in self.strata.rates:
            verdict = verdicts[figure] = Verdict(strata=self.strata.median(figure))
            if medians := [(side.median(figure), side.name) for side in self.peers if figure in side.rates]:
                verdict.peer, verdict.peer_setting = max(medians)
                verdict.ratio = verdict.strata / verdict.peer
        return verdicts


def print_report(report: Report) -> None:
    for label, text in _circumstances(report).items():
        print(f"{label + ':':<10} {text}")
    print()

    verdicts = report.verdicts()
    rows = [_row(side, list(verdicts)) for side in (report.strata, *report.peers)]
    if report.peers:
        rows.append(["llama.cpp at its best", *(f"{v.peer:,.1f}" for v in verdicts.values()), ""])
        rows.append(["Strata / llama.cpp", *(f"{v.ratio:.2f}x" for v in verdicts.values()), ""])
    title = "Tokens per second: the median, the range and the number of runs"
    print_table(["", *verdicts, "VRAM"], rows, title)


def check_writable(path: Path) -> None:
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise InputError(f"cannot write to {path}")


def write_json(report: Report, path: Path) -> None:
    content = {"figures": report.verdicts(), **msgspec.structs.asdict(report)}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def _circumstances(report: Report) -> dict[str, str]:
    lines = {
        "Model": f"{report.model}, {size(report.file_bytes)}",
        "Hardware": f"{report.hardware}; {report.cores} cores",
        "Strata": report.strata_setup,
    }
    if report.peer_setup:
        lines["llama.cpp"] = report.peer_setup
    if report.vram_share is not None:
        lines["Experts"] = f"{100 * report.vram_share:g}% on the device"
    if total := report.vram_total:
        totals = report.strata_statistics
        share = percent(totals.cache_bytes, totals.expert_bytes)
        lines["VRAM"] = f"{size(total)} in all, where Strata has {share} of the experts"
        if over := [s.name for s in (report.strata, *report.peers) if (s.vram_bytes or 0) > total]:
            lines["VRAM"] += f"; EXCEEDED by {' and '.join(over)}"
    if report.decode_tokens:
        lookups = report.strata_decode_lookups
        tiers = ", ".join(
            f"{percent(n, sum(lookups))} {tier}" for tier, n in zip(TIERS, lookups, strict=True) if n
        )
        lines["Decode"] = (
            f"{report.requests} x {report.decode_tokens} tokens after {report.decode_depth}; "
            f"Strata's lookups: {tiers}"
        )
    if report.decode_tokens and (decode := report.strata_statistics.decode).fetched_ahead:
        lines["Decode"] += (
            f"; {percent(decode.used_ahead, decode.fetched_ahead)} of prefetched experts were used"
        )
    for length, traffic in report.strata_prompt_traffic.items():
        if traffic.fetched_bytes:
            lines[f"Prompt of {length:,}"] = (
                f"Strata fetched {size(traffic.fetched_bytes)} in {traffic.batches} "
                f"{'batch' if traffic.batches == 1 else 'batches'}; "
                f"all experts have {size(report.strata_statistics.expert_bytes)}"
            )
    ram = report.strata_ram_bytes
    lines["RAM"] = f"{size(sum(ram.values()))} in Strata's {len(ram)} processes (PSS)"
    lines["RAM"] += f", for a file of {size(report.file_bytes)}"
    return lines


def _row(side: Side, figures: list[str]) -> list[str]:
    def cell(figure: str) -> str:
        rates = side.rates.get(figure)
        return (
            f"{side.median(figure):,.1f} ({min(rates):,.0f}-{max(rates):,.0f}; {len(rates)})"
            if rates
            else "-"
        )

    return [side.name, *map(cell, figures), "-" if side.vram_bytes is None else size(side.vram_bytes)]
