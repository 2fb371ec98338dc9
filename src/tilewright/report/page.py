"""A program's plan as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from tilewright.ir.kernel import Kernel
from tilewright.ir.types import Space
from tilewright.plan.request import Refused
from tilewright.report import pictures
from tilewright.report.advice import Plan, plans_of, request_of

_STYLE = """
:root { color-scheme: light dark; --paper: #fff; --ink: #1f2328; --soft: #59636e; --rule: #d1d9e0;
  --panel: #f6f8fa; --accent: #0969da; --warn: #9a6700 }
@media (prefers-color-scheme: dark) { :root { --paper: #0d1117; --ink: #e6edf3; --soft: #9198a1;
  --rule: #3d444d; --panel: #161b22; --accent: #58a6ff; --warn: #e3b341 } }
body { background: var(--paper); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; border-bottom: 1px solid var(--rule); margin-top: 2rem }
h3 { font-size: 1rem; margin-bottom: .3rem }
pre, code, summary { font: 13px/1.45 ui-monospace, Menlo, Consolas, monospace }
pre { background: var(--panel); border-radius: 6px; padding: .7rem; overflow: auto;
  margin: .4rem 0 }
details { border-left: 2px solid var(--rule); padding-left: .7rem; margin: .6rem 0 }
summary { cursor: pointer }
a { color: var(--accent); margin-right: 1rem }
figure { margin: .5rem 0 }
figcaption, .soft { color: var(--soft); font-size: 13px }
.refused li::marker, .advice li::marker { color: var(--warn) }
.refused { color: var(--warn); font-size: 14px; margin: .3rem 0 }
table { border-collapse: collapse }
th, td { text-align: right; padding: .2rem .7rem; border-bottom: 1px solid var(--rule) }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""


class Resources(NamedTuple):
    """Of one launch. `registers` are a thread's; they and the spills are known only for CUDA."""

    kernel: str
    registers: int | None
    spilled_bytes: int | None
    shared_bytes: int


class Work(NamedTuple):
    flops: int
    size_bytes: int
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Report:
    """`passes` has a heading and the IR for each step. `remark` says why registers are missing."""

    title: str
    target: str
    summary: Sequence[str]
    problem: str
    facts: Sequence[str]
    advice: Sequence[str]
    kernels: Sequence[tuple[Kernel, str]]
    requirements: Sequence[str]
    resources: Sequence[Resources]
    remark: str
    work: Work
    passes: Sequence[tuple[str, str]]
    source: str


def _tag(name: str, text: object, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def _list(items: Iterable[object], style: str = "plain") -> str:
    listed = "".join(_tag("li", item) for item in items)
    return listed and f'<ul class="{style}">{listed}</ul>'


def _folded(summary: object, inside: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}>{_tag('summary', summary)}{inside}</details>"


def _refusal(refusal: Refused) -> str:
    return f"Refused {refusal.plan}: it needs {refusal.need}."


def _plan(plan: Plan) -> str:
    refusals = _list(map(_refusal, plan.refusals), "refused")
    is_global = request_of(plan).view.space is Space.GLOBAL
    return _folded(plan, refusals + pictures.lanes(plan), is_open=is_global)


def _kernels(report: Report) -> Iterator[str]:
    for kernel, heading in report.kernels:
        plans = plans_of(kernel)
        # An indented note is a refusal, which is shown with its plan.
        others = [n for n in kernel.notes if n not in map(str, plans) and not n.startswith(" ")]
        schedule = _tag("pre", "\n".join(others)) if others != [kernel.name] else ""
        yield _tag("h3", heading) + schedule + "".join(map(_plan, plans))


def _resources(report: Report) -> str:
    def row(cell: str, items: Iterable[object]) -> str:
        return f"<tr>{''.join(_tag(cell, '-' if x is None else x) for x in items)}</tr>"

    head = row("th", ("Kernel", "Registers", "Spilled bytes", "Shared bytes"))
    table = f"<table>{head}{''.join(row('td', each) for each in report.resources)}</table>"
    return table + _tag("p", report.remark, "soft")


def _roofline(work: Work) -> str:
    computing, moving = work.flops / work.flops_per_second, work.size_bytes / work.bytes_per_second
    text = _tag(
        "p",
        f"{work.flops:,} FLOP take {computing * 1e6:.3g} µs at "
        f"{work.flops_per_second / 1e12:.3g} TFLOP/s, and {work.size_bytes:,} bytes take "
        f"{moving * 1e6:.3g} µs at {work.bytes_per_second / 1e9:,.0f} GB/s: it is bound by "
        f"{'arithmetic' if computing > moving else 'memory'}. These are the nominal rates of the "
        "target's table; nothing was timed.",
    )
    if not (computing and moving):
        return text
    # Both axes are logarithmic, and the ridge is in the middle.
    decades = math.log10(computing / moving)
    x = 230 + 70 * max(-3.0, min(3.0, decades))
    y = 30 + max(0, 230 - x) / 2
    ridge, own = work.flops_per_second / work.bytes_per_second, work.flops / work.size_bytes
    return (
        f'{text}<svg role="img" aria-label="Roofline" viewBox="0 0 460 170" width="460" '
        'style="max-width:100%" fill="currentColor" font-size="12">'
        '<path d="M10 5V145H455M230 30V145" fill="none" stroke="var(--rule)"/>'
        '<path d="M10 140 230 30H455" fill="none" stroke="currentColor" stroke-width="1.5"/>'
        f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="var(--accent)"/>'
        f'<text x="{x:.0f}" y="{y - 12:.0f}" text-anchor="middle" fill="var(--accent)">'
        f"{own:.3g}</text>"
        f'<text x="230" y="162" text-anchor="middle">FLOP a byte; the ridge is at {ridge:.3g}'
        "</text></svg>"
    )


def page(report: Report) -> str:
    requirements = _list(report.requirements) or _tag("p", "None.")
    sections = {
        "Problem": _tag("pre", report.problem) + _list(report.facts),
        "What to change": _list(report.advice, "advice"),
        "Schedule and plans": "".join(_kernels(report)) or _tag("p", "Nothing is launched."),
        "Requirements": requirements,
        "Resources": _resources(report),
        "Roofline": _roofline(report.work),
        "Passes": "".join(_folded(name, _tag("pre", ir)) for name, ir in report.passes),
        "Source": _folded(f"{len(report.source.splitlines())} lines", _tag("pre", report.source)),
    }
    shown = {name: name.split()[-1].lower() for name, inside in sections.items() if inside}
    links = " ".join(f'<a href="#{anchor}">{name}</a>' for name, anchor in shown.items())
    body = "\n".join(f'<h2 id="{at}">{name}</h2>\n{sections[name]}' for name, at in shown.items())
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', report.title)}<style>{_STYLE}</style></head>\n<body>"
        f"{_tag('h1', report.title)}{_tag('p', f'Planned for {report.target}', 'soft')}"
        f"{_list(report.summary)}<nav>{links}</nav>\n{body}\n</body></html>\n"
    )
