"""Problems against the roofline, as one self-contained SVG.

Each problem has a row. Its marks say what share of the roofline each contender reached, on a
logarithmic axis, so equal distances are equal speedups.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

_ROW, _TOP, _MARGIN, _PLOT_WIDTH, _CHARACTER = 18, 84, 16, 560, 7.4
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --rule: #d1d9e0; --s0: #0969da; --s1: #bc4c00; --s2: #59636e }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --rule: #30363d; --s0: #58a6ff; --s1: #f0883e;
        --s2: #9198a1 }
}
text { font: 12px ui-monospace, Menlo, Consolas, monospace; fill: #1f2328; fill: var(--ink) }
.paper { fill: #fff; fill: var(--paper) }
.rule { stroke: #d1d9e0; stroke: var(--rule) }
.roof { stroke: #1f2328; stroke: var(--ink) }
.s0 { fill: #0969da; fill: var(--s0) }
.s1 { fill: #bc4c00; fill: var(--s1) }
.s2 { fill: #59636e; fill: var(--s2) }
"""
# Shapes differ as well as colours, for readers who cannot tell the colours apart.
_MARKS = (
    "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0z",
    "m0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
    "m0-5l5 9h-10z",
)


@dataclass(frozen=True)
class Row:
    name: str
    floor_seconds: float  # what counts as 100%
    seconds: Mapping[str, float]  # for each contender that was timed


def draw_roofline(title: str, roofline: str, rows: Sequence[Row]) -> str:
    return draw_speeds(title, f"Share of the roofline: {roofline}. Further right is faster.", rows)


def draw_speeds(title: str, subtitle: str, rows: Sequence[Row]) -> str:
    """Contenders are marked in the order in which they first appear; three can be told apart."""
    contenders = list(dict.fromkeys(name for row in rows for name in row.seconds))
    shares = [row.floor_seconds / seconds for row in rows for seconds in row.seconds.values()]
    low = math.floor(math.log2(min([*shares, 0.25])))
    high = math.ceil(math.log2(max([*shares, 1.0])))
    left = 2 * _MARGIN + _CHARACTER * max((len(_printable(row.name)) for row in rows), default=0)
    longest = _CHARACTER * max(len(title), len(subtitle))
    width = max(left + _PLOT_WIDTH + 2 * _MARGIN, longest + 2 * _MARGIN)
    bottom = _TOP + _ROW * len(rows)

    def place(share: float) -> float:
        return left + _PLOT_WIDTH * (math.log2(share) - low) / (high - low)

    box = f"0 0 {width:.0f} {bottom + _MARGIN}"
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=box, role="img")
    svg.set("width", f"{width:.0f}")
    _add(svg, "title", title)
    ElementTree.SubElement(svg, "style").text = _STYLE
    _add(svg, "rect", width="100%", height="100%", class_="paper")
    _add(svg, "text", title, x=_MARGIN, y=20, font_weight="bold")
    _add(svg, "text", subtitle, x=_MARGIN, y=37)
    x = _MARGIN + 5.0
    for index, contender in enumerate(contenders):
        _mark(svg, index, x, 52)
        _add(svg, "text", contender, x=x + 10, y=56)
        x += 34 + _CHARACTER * len(contender)
    for power in range(low, high + 1):
        x, kind = place(2.0**power), "rule" if power else "roof"
        _add(svg, "line", x1=x, x2=x, y1=_TOP - 4, y2=bottom, class_=kind)
        if power % math.ceil((high - low) / 10) == 0:
            _add(svg, "text", f"{100 * 2.0**power:.3g}%", x=x, y=_TOP - 8, text_anchor="middle")
    for number, row in enumerate(rows):
        y = _TOP + _ROW * (number + 0.5)
        _add(svg, "text", row.name, x=left - _MARGIN, y=y + 4, text_anchor="end")
        _add(svg, "line", x1=left, x2=left + _PLOT_WIDTH, y1=y, y2=y, class_="rule")
        for contender, seconds in reversed(list(row.seconds.items())):
            share = row.floor_seconds / seconds
            mark = _mark(svg, contenders.index(contender), place(share), y)
            _add(mark, "title", f"{contender}: {seconds * 1e6:.1f} µs, {share:.0%}")
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _mark(svg: ElementTree.Element, index: int, x: float, y: float) -> ElementTree.Element:
    index %= len(_MARKS)
    return _add(svg, "path", d=f"M{x:.1f} {y:.1f}{_MARKS[index]}", class_=f"s{index}")


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: float | str
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    for name, value in attributes.items():
        spelled = value if isinstance(value, str) else f"{value:.1f}"
        element.set(name.rstrip("_").replace("_", "-"), spelled)
    element.text = _printable(text)
    return element


def _printable(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
