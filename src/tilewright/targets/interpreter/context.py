"""What the compiler of each kind of statement is given."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir.expr import Expr
from tilewright.ir.kernel import Kernel
from tilewright.ir.types import Space
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.interpreter.expressions import Expressions
from tilewright.targets.interpreter.fault import require
from tilewright.targets.interpreter.placement import Placement
from tilewright.targets.interpreter.state import Subgroup
from tilewright.targets.interpreter.values import Array, per_lane


class Context:
    def __init__(self, kernel: Kernel, capabilities: Capabilities) -> None:
        self.kernel = kernel
        self.capabilities = capabilities
        self.lanes = kernel.lanes
        self.placement = Placement(kernel)
        self.value = Expressions(kernel, self.placement)

    def uniform(self, node: Expr) -> Callable[[Subgroup], int]:
        """For an integer, pointer or condition that must be the same in all lanes."""
        require(node.type.lanes == 1, f"{node} must be uniform")
        evaluate = self.value(node)
        return lambda subgroup: int(evaluate(subgroup))

    def vector(self, node: Expr) -> Callable[[Subgroup], Array]:
        evaluate, lanes = self.value(node), self.lanes
        return lambda subgroup: per_lane(evaluate(subgroup), lanes)

    def require_supported(self, supported: object, what: str) -> None:
        require(supported, f"{self.capabilities.name} does not support {what}")


def require_space(pointer: Expr, space: Space) -> None:
    require(pointer.type.space is space, f"{pointer} must point to {space.value} memory")
