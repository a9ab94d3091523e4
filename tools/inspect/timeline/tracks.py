"""Sorts a recording's spans onto a track for each worker and each link."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from strata.pipeline.recording import HOST, Recording, Span, Worker

LATE, TRUNK = "late entry", "trunk"


class Bar(NamedTuple):
    activity: str
    start_ns: int
    end_ns: int
    step: int
    layer: int
    bytes: int = 0


@dataclass
class Track:
    name: str
    is_link: bool
    bars: list[Bar] = field(default_factory=list)  # by their start

    def lines(self) -> list[list[Bar]]:
        """Spreads the bars over the fewest lines on which none overlap."""
        lines: list[list[Bar]] = []
        for bar in self.bars:
            if line := next((line for line in lines if line[-1].end_ns <= bar.start_ns), None):
                line.append(bar)
            else:
                lines.append([bar])
        return lines


def find_tracks(recording: Recording) -> list[Track]:
    """Each worker, and after it its links."""
    tracks: dict[str, Track] = {}
    for worker in recording.workers:
        tracks[worker.name] = Track(worker.name, False, list(_trunk_bars(worker)))
        busy_until: dict[str, int] = {}
        for span in sorted(worker.spans, key=lambda span: span.start_ns):
            link = _link(worker, span)
            if span.activity == "step" or (link and not span.amount):
                continue
            track = tracks.setdefault(link, Track(link, True)) if link else tracks[worker.name]
            # While a track is at work on something else, it is not late.
            ready = max(span.start_ns - span.late_ns, busy_until.get(track.name, 0))
            if ready < span.start_ns:
                track.bars.append(Bar(LATE, ready, span.start_ns, span.step, span.layer))
            track.bars.append(
                Bar(span.activity, span.start_ns, end_of(span), span.step, span.layer, span.amount)
            )
            busy_until[track.name] = max(busy_until.get(track.name, 0), end_of(span))
    for track in tracks.values():
        track.bars.sort(key=lambda bar: (bar.start_ns, bar.end_ns))
    return [track for track in tracks.values() if track.bars]


def steps_of(worker: Worker) -> list[Span]:
    return sorted((span for span in worker.spans if span.activity == "step"), key=lambda span: span.start_ns)


def end_of(span: Span) -> int:
    return span.start_ns + span.duration_ns


def _link(worker: Worker, span: Span) -> str | None:
    source, target = {
        "fetch": (HOST, worker.name),
        "fill": (HOST, worker.name),
        "hand in": (HOST, worker.name),
        "hand on": (worker.name, HOST),
        "rows in": (worker.partner, worker.name),
        "rows out": (worker.name, worker.partner),
    }.get(span.activity, (None, None))
    return source and f"{source} -> {target}"


def _trunk_bars(worker: Worker) -> Iterator[Bar]:
    """The trunk's time: all of a step except from each layer's "rows out" to the end of its "combine"."""
    marks = [span for span in worker.spans if span.activity in ("rows out", "combine")]
    marks.sort(key=lambda span: span.start_ns)
    starts = [span.start_ns for span in marks]
    for step in steps_of(worker):
        since, layer = step.start_ns, step.layer
        for mark in marks[bisect.bisect_left(starts, since) : bisect.bisect_left(starts, end_of(step))]:
            if mark.activity == "combine":
                since, layer = end_of(mark), mark.layer
            elif since < (until := mark.start_ns if mark.amount else end_of(mark)):
                yield Bar(TRUNK, since, until, step.step, mark.layer)
        if since < end_of(step):
            yield Bar(TRUNK, since, end_of(step), step.step, layer)
