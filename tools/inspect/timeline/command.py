"""Writes a timeline's files, and prints its totals."""

from collections import defaultdict
from pathlib import Path

from strata.kernels.abi import SMALL_BATCH_ROWS
from strata.pipeline import InputError
from strata.pipeline.display import say
from strata.pipeline.recording import Recording
from strata.shm.sizes import size
from strata.tools.inspect.timeline import files
from strata.tools.inspect.timeline.tracks import LATE, Track, end_of, find_tracks, steps_of
from strata.tools.report import read_recording
from strata.tools.tables import print_table


def show_timeline(report: Path, html: Path | None, perfetto: Path | None) -> None:
    paths = [path.resolve() for path in (report, html, perfetto) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the report, --html and --perfetto must be different files")
    recording = read_recording(report)
    tracks = find_tracks(recording)
    if not tracks:
        raise InputError(f"{report} is of a run that took no step")
    if html:
        _write(html, files.page(report.name, recording, tracks))
    if perfetto:
        _write(perfetto, files.trace(tracks))
    _show_tracks(tracks)
    _show_entries(recording)
    if recording.skipped_ns:
        start, end = recording.skipped_ns
        say(f"the recording leaves out the run's middle, from {start / 1e9:.2f} s to {end / 1e9:.2f} s")
    if not html and not perfetto:
        say("--html FILE writes the timeline as a page, and --perfetto FILE as a trace")


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _show_tracks(tracks: list[Track]) -> None:
    rows = []
    for track in tracks:
        times: dict[str, int] = defaultdict(int)
        for bar in track.bars:
            kind = "wait" if bar.activity.startswith("await") else LATE if bar.activity == LATE else "busy"
            times[kind] += bar.end_ns - bar.start_ns
        moved = sum(bar.bytes for bar in track.bars)
        traffic = (size(moved), f"{moved / max(times['busy'], 1):.1f}") if track.is_link else ("", "")
        rows.append((track.name, *(f"{times[kind] / 1e6:,.2f}" for kind in ("busy", LATE, "wait")), *traffic))
    print_table(("worker or link", "busy, ms", "late entry, ms", "waiting, ms", "bytes", "GB/s"), rows)


def _show_entries(recording: Recording) -> None:
    """How far apart the workers start a layer, and the time after the last has started.

    A better order of transfers can shorten only the second.
    """
    # By step and layer: each worker's start and end.
    layers: dict[tuple[int, int], dict[str, tuple[int, int]]] = defaultdict(dict)
    is_large: dict[tuple[int, int], bool] = {}
    for worker in recording.workers:
        rows = {step.step: step.amount for step in steps_of(worker)}
        for span in worker.spans:
            key = span.step, span.layer
            if span.activity == "combine" and span.step in rows:
                is_large[key] = rows[span.step] > SMALL_BATCH_ROWS
            if span.activity in ("fetch", "rows in", "experts") or (span.activity == "rows out" and not rows):
                start, end = layers[key].get(worker.name, (span.start_ns, 0))
                layers[key][worker.name] = min(start, span.start_ns), max(end, end_of(span))
    lines = []
    for name, large in ((f"over {SMALL_BATCH_ROWS} rows", True), (f"up to {SMALL_BATCH_ROWS} rows", False)):
        shared = [
            each.values() for key, each in layers.items() if is_large.get(key) == large and len(each) > 1
        ]
        spread = sum(max(times)[0] - min(times)[0] for times in shared)
        after = sum(max(end for _, end in times) - max(times)[0] for times in shared)
        if shared:
            lines.append(
                (name, len(shared), *(f"{total / len(shared) / 1e3:,.1f}" for total in (spread, after)))
            )
    if lines:
        header = ("batches", "layers", "entry spread, us", "after the last entry, us")
        print_table(header, lines, "The mean layer whose experts ran in several workers")
