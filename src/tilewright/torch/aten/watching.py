"""What the graphs did during a call that is being explained."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import sympy
    from torch import fx

    from tilewright.report.cuts import TimedGraph
    from tilewright.torch.aten.importing import Imported
    from tilewright.torch.aten.segments import Segment

_RESUMED = "torch_dynamo_resume_in"  # starts the name of the code that follows a graph break


class GraphCall(NamedTuple):
    """One run of an ATen graph. `symbols` has the values that its sizes had."""

    module: fx.GraphModule
    imported: Imported
    segments: Sequence[Segment]
    symbols: dict[sympy.Symbol, int]
    arguments: Sequence[Any]
    outputs: Sequence[Any]


@dataclass
class Seen:
    """Each of the `calls` has added one of the `graphs` for each of its segments."""

    graphs: list[TimedGraph] = field(default_factory=list)
    calls: list[GraphCall] = field(default_factory=list)
    has_break: bool = False

    def add(self, call: GraphCall) -> None:
        self.calls.append(call)
        frames = traceback.walk_stack(None)
        self.has_break |= any(x.f_code.co_name.startswith(_RESUMED) for x, _ in frames)


SEEN: list[Seen] = []  # innermost last
