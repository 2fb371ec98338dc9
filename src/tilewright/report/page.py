"""A program's plan as one HTML page."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.kernel import Kernel
from tilewright.ir.types import Space
from tilewright.plan.request import Refused
from tilewright.report import pictures
from tilewright.report.advice import Plan, plans_of, request_of
from tilewright.report.markup import document, folded, listed, row, tag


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


def _refusal(refusal: Refused) -> str:
    return f"Refused {refusal.plan}: it needs {refusal.need}."


def _plan(plan: Plan) -> str:
    refusals = listed(map(_refusal, plan.refusals), "refused")
    is_global = request_of(plan).view.space is Space.GLOBAL
    return folded(plan, refusals + pictures.lanes(plan), is_open=is_global)


def _kernels(report: Report) -> Iterator[str]:
    for kernel, heading in report.kernels:
        plans = plans_of(kernel)
        # An indented note is a refusal, which is shown with its plan.
        others = [n for n in kernel.notes if n not in map(str, plans) and not n.startswith(" ")]
        schedule = tag("pre", "\n".join(others)) if others != [kernel.name] else ""
        yield tag("h3", heading) + schedule + "".join(map(_plan, plans))


def _resources(report: Report) -> str:
    head = row("th", ("Kernel", "Registers", "Spilled bytes", "Shared bytes"))
    table = f"<table>{head}{''.join(row('td', each) for each in report.resources)}</table>"
    return table + tag("p", report.remark, "soft")


def _roofline(work: Work) -> str:
    computing, moving = work.flops / work.flops_per_second, work.size_bytes / work.bytes_per_second
    text = tag(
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
    requirements = listed(report.requirements) or tag("p", "None.")
    sections = {
        "Problem": tag("pre", report.problem) + listed(report.facts),
        "What to change": listed(report.advice, "advice"),
        "Schedule and plans": "".join(_kernels(report)) or tag("p", "Nothing is launched."),
        "Requirements": requirements,
        "Resources": _resources(report),
        "Roofline": _roofline(report.work),
        "Passes": "".join(folded(name, tag("pre", ir)) for name, ir in report.passes),
        "Source": folded(f"{len(report.source.splitlines())} lines", tag("pre", report.source)),
    }
    shown = {name: name.split()[-1].lower() for name, inside in sections.items() if inside}
    links = " ".join(f'<a href="#{anchor}">{name}</a>' for name, anchor in shown.items())
    body = "\n".join(f'<h2 id="{at}">{name}</h2>\n{sections[name]}' for name, at in shown.items())
    opening = f"{tag('p', f'Planned for {report.target}', 'soft')}{listed(report.summary)}"
    return document(report.title, f"{opening}<nav>{links}</nav>\n{body}")
