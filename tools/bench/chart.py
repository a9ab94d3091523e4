"""Draws the speed ratios of a table's report as bars, in SVG."""

import math
from pathlib import Path
from xml.etree import ElementTree

from strata.shm.errors import InputError
from strata.tools.bench.table_report import Line

_WIDTH, _AXIS, _SETUP_X, _BARS = 840, 450, 16, 330  # in pixels; the bars start at _AXIS
_TOP, _LINE, _BAR, _GAP = 58, 24, 16, 8
_INK, _FAINT, _BLUE = "#1f2328", "#59636e", "#2a78d6"


def write_chart(lines: list[Line], path: Path) -> None:
    bars = [(line, line.ratio) for line in lines if line.ratio]
    if not bars:
        raise InputError("the report holds none of the rows to draw, or none with a figure of llama.cpp")
    per_unit = _BARS / max(2, math.ceil(max(ratio for _, ratio in bars)))
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})

    def add(tag: str, text: str | None = None, **values: object) -> None:
        attributes = {name.replace("_", "-"): str(value) for name, value in values.items()}
        ElementTree.SubElement(svg, tag, attributes).text = text

    def label(text: str, x: float, y: float, colour: str = _INK, size: int = 13, **values: object) -> None:
        add("text", text, x=round(x, 1), y=y, fill=colour, font_size=size, **values)

    add("rect", width="100%", height="100%", rx=6, fill="white")  # so that it reads on a dark page too
    label("Strata's speed, as a multiple of llama.cpp's best", _SETUP_X, 28, size=15, font_weight="bold")
    y, setup = _TOP - _GAP, None
    for line, ratio in bars:
        if line.setup != setup:
            y, setup = y + _GAP, line.setup
            label(setup, _SETUP_X, y + 13)
        width = round(ratio * per_unit, 1)
        label(line.work, _AXIS - 8, y + 13, _FAINT, text_anchor="end")
        add("rect", x=_AXIS, y=y, width=width, height=_BAR, rx=2, fill=_BLUE)
        label(f"{ratio:.2f}x", _AXIS + max(width, per_unit) + 6, y + 13, font_weight="bold")
        y += _LINE
    peer_x = round(_AXIS + per_unit, 1)
    add("line", x1=peer_x, x2=peer_x, y1=_TOP - 6, y2=y, stroke=_INK, stroke_dasharray="3 3")
    label("llama.cpp", peer_x, y + 14, _FAINT, 12, text_anchor="middle")
    height = y + 26
    svg.attrib |= {"width": str(_WIDTH), "height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    ElementTree.indent(svg)
    try:
        path.write_bytes(ElementTree.tostring(svg) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
