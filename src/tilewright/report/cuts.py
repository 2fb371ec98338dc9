"""A model as it was cut into kernels, as a screen of text or a page."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import ArgumentError
from tilewright.report import markup

_SCREEN_ROWS, _NAMED_OPERATORS = 44, 12


class TimedKernel(NamedTuple):
    """One launch. `size_bytes` are those of its arrays, and `reason` is why it ends there."""

    layer: str
    operations: str
    schedule: str
    seconds: float
    size_bytes: int
    reason: str


class TimedGraph(NamedTuple):
    kernels: Sequence[TimedKernel]
    temporary_bytes: int


class ModelExplanation:
    """What `explain` returns for a model. `kernels` are in the order in which they ran, and `left`
    describes each operator that the framework ran."""

    def __init__(
        self,
        title: str,
        graphs: Sequence[TimedGraph],
        left: Sequence[str],
        export: Callable[[Path, str, str | None], list[Path]],
        exportable: Collection[str] = (),
    ) -> None:
        self._lacking = [x for x in left if x not in exportable]  # even in an export
        self._export = export  # it takes a path, a title and a target
        self._title, self._graphs, self.left = title, graphs, list(left)
        self.kernels = [kernel for graph in graphs for kernel in graph.kernels]
        self.seconds = sum(kernel.seconds for kernel in self.kernels)

    def _summary(self) -> str:
        temporary_bytes = max(graph.temporary_bytes for graph in self._graphs)
        return (
            f"{self.seconds * 1e3:.3g} ms in {len(self.kernels)} kernels, timed one by one; "
            f"graphs: {len(self._graphs)}; temporaries: {temporary_bytes / 1e6:.3g} MB; "
            f"operators left to the framework: {len(self.left)}"
        )

    def html(self, title: str | None = None) -> str:
        """One self-contained page, with a bar for each kernel's time."""
        longest = max((kernel.seconds for kernel in self.kernels), default=0) or 1

        def row(x: TimedKernel) -> str:
            bar = f'<div class="bar" style="width:{8 * x.seconds / longest:.2f}rem"></div>'
            cells = x.layer or "-", x.operations, x.schedule, f"{x.size_bytes / 1e6:.1f}", x.reason
            own = "".join(markup.tag("td", cell) for cell in cells)
            return f"<tr><td>{x.seconds * 1e6:.1f}{bar}</td>{own}</tr>"

        head = markup.row("th", ("µs", "Layer", "Fused", "Schedule", "MB", "Cut because"))
        body = markup.tag("p", self._summary())
        for number, graph in enumerate(self._graphs, 1):
            rows = "\n".join(map(row, graph.kernels))
            body += f'<h2>Graph {number}</h2><table class="words">{head}{rows}</table>'
        if self.left:
            body += f"<h2>Left to the framework</h2>{markup.listed(self.left)}"
        return markup.document(self._title if title is None else title, body)

    def export(
        self, path: str | os.PathLike[str], title: str | None = None, *, target: str | None = None
    ) -> list[Path]:
        """Writes the model for use with no Python, and returns the files' paths.

        No operator may be left to the framework, and no branch may depend on data.

        Args:
            path: The files' folder and name. For `out/net` they are `net.h`, `net.weights`, and
                `net.o` or `net.cu`, and the entry point is `tw_net`.
            title: Goes into a comment.
            target: A `cpu` or `cuda` target, which need not be present on this machine. By default
                it is the one that ran the call.
        """
        if lacking := self._lacking:
            named, rest = lacking[:_NAMED_OPERATORS], len(lacking) - _NAMED_OPERATORS
            lines = "".join(f"\n  {x}" for x in [*named, *[f"and {rest} more"] * (rest > 0)])
            raise ArgumentError(f"the model cannot be exported, as these have no kernel:{lines}")
        return self._export(Path(path), self._title if title is None else title, target)

    def _repr_html_(self) -> str:
        return markup.framed(self.html())

    def __repr__(self) -> str:
        alike = defaultdict[TimedKernel, list[TimedKernel]](list)
        for kernel in self.kernels:
            alike[kernel._replace(layer="", seconds=0)].append(kernel)
        totals = [(sum(x.seconds for x in each), len(each), each[0]) for each in alike.values()]
        rows = [("us", "count", "first layer", "fused", "schedule", "cut because")] + [
            (f"{seconds * 1e6:.1f}", str(count), x.layer or "-", x.operations, x.schedule, x.reason)
            for seconds, count, x in sorted(totals, reverse=True)[:_SCREEN_ROWS]
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        rest = ["(shortened: the HTML page has every kernel)"] * (len(totals) > _SCREEN_ROWS)
        return "\n".join([self._summary(), *lines, *rest])
