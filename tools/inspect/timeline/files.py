"""The timeline as a page, and as a trace in the JSON format that Perfetto opens."""

import bisect
from importlib import resources

import msgspec

from strata.pipeline.recording import Recording
from strata.tools.inspect.timeline.tracks import Track, end_of, steps_of


def page(title: str, recording: Recording, tracks: list[Track]) -> bytes:
    data = {
        "title": title,
        "description": recording.description,
        "skipped": recording.skipped_ns,
        "steps": _whole_steps(recording),
        "tracks": [{"name": each.name, "isLink": each.is_link, "lines": each.lines()} for each in tracks],
    }
    folder = resources.files(__package__)
    html = (folder / "page.html").read_bytes().replace(b"/* page.js */", (folder / "page.js").read_bytes())
    return html.replace(b"/* data */", msgspec.json.encode(data).replace(b"<", rb"\u003c"))


def _whole_steps(recording: Recording) -> list[tuple[int, int, int, int]]:
    """The primary's steps as (start, end, number, rows), each from its start in the first stage."""
    *stages, primary = [steps for steps in map(steps_of, recording.workers) if steps] or [[]]
    whole = [(0, 0, 0, 0)]
    for step in primary:
        start = step.start_ns
        for steps in reversed(stages):
            if earlier := bisect.bisect_right(steps, start, key=end_of):
                start = steps[earlier - 1].start_ns
        whole.append((max(start, whole[-1][1]), end_of(step), step.step, step.amount))
    return whole[1:]


def trace(tracks: list[Track]) -> bytes:
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": group, "args": {"name": name}}
        for group, name in ((1, "workers"), (2, "links"))
    ]
    lines = [(track, line) for track in tracks for line in track.lines()]
    for thread, (track, line) in enumerate(lines, start=3):
        place = {"pid": 1 + track.is_link, "tid": thread}
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track.name}})
        for bar in line:
            details = {"step": bar.step, "layer": bar.layer} | ({"bytes": bar.bytes} if bar.bytes else {})
            times = {"ts": bar.start_ns / 1e3, "dur": (bar.end_ns - bar.start_ns) / 1e3}
            events.append({"ph": "X", "name": bar.activity, **place, **times, "args": details})
    return msgspec.json.encode({"displayTimeUnit": "ns", "traceEvents": events})
