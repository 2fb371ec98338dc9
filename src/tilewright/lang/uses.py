"""Who uses each value of a loop over tiles, which decides when it is loaded and where it lies."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.products import Product
from tilewright.lang.record import Load, Loop, Multiply, Statement, Store, Term

TILE = "tile"  # where a value is needed, unless that is the side m or n of a multiply


def _users(number: int, launch: Loop) -> list[Statement]:
    return [
        statement
        for statement in launch.walk()
        if any(isinstance(x, Term) and number in x.inputs for x in vars(statement).values())
    ]


def uses_of(number: int, launch: Loop, product: Product | None) -> list[str]:
    uses = []
    for user in _users(number, launch):
        if isinstance(user, Multiply) and product:
            sides = product.factors[user].items()
            uses += [side for side, x in sides if isinstance(x, Term) and number in x.inputs]
        else:
            uses.append(TILE)
    return list(dict.fromkeys(uses))


def is_only_stored(load: Load, after: Sequence[Statement], launch: Loop) -> bool:
    """Whether the load can wait for the next store, which is the only statement to use it."""
    following = [s for s in after if isinstance(s, Store | Loop)][:1]
    return bool(following) and _users(load.number, launch) == following
