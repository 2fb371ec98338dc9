"""A broken rule, on its way up to the code that knows which statement broke it."""

from tilewright.ir.printer import format_block
from tilewright.ir.stmt import Stmt

_MOST_CHARACTERS = 400


class Fault(Exception):
    """Holds only the cause. Users see it as an `ExecutionError`."""


def require(holds: object, cause: str) -> None:
    if not holds:
        raise Fault(cause)


def quote(stmt: Stmt | None) -> str:
    """A statement's own line, without the statements inside it."""
    if stmt is None:
        return "the start"
    line = format_block((stmt,)).partition("\n")[0]
    return f"`{line[:_MOST_CHARACTERS]}{'...' * (len(line) > _MOST_CHARACTERS)}`"
