"""Rebuilding expressions. A rebuilt node goes through its constructor, so it is simplified."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from tilewright.ir import arith, values
from tilewright.ir.expr import (
    Advance,
    Binary,
    Bitcast,
    Broadcast,
    Buffer,
    Cast,
    Expr,
    Fma,
    Index,
    LoadedIndex,
    Product,
    Select,
    Shuffle,
    Sum,
    Unary,
    Var,
)


def rebuild(node: Expr, operands: Sequence[Expr]) -> Expr:
    """`node` with other operands."""
    if all(map(operator.is_, operands, node.operands)):
        return node
    match node:
        case Sum(terms, constant):
            weights = [weight for _, weight in terms]
            return arith.weighted_sum(zip(operands, weights, strict=True), constant)
        case Binary(op):
            return values.binary(op, *operands)
        case Product():
            return arith.as_index(arith.product(operands))
        case Unary(function):
            return values.unary(function, *operands)
        case Fma():
            return values.fma(*operands)
        case Select():
            return values.select(*operands)
        case Cast(_, target):
            return values.cast(operands[0], target)
        case Bitcast(_, target):
            return values.bitcast(operands[0], target)
        case Broadcast(_, lanes):
            return values.broadcast(operands[0], lanes)
        case Shuffle():
            return values.shuffle(*operands)
        case Advance():
            return values.advance(*operands)
        case LoadedIndex(_, _, element):
            return values.loaded_index(operands[0], operands[1], element)
    raise AssertionError(f"{type(node).__name__} has no operands")


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node, operands first, and remembers its answers."""
    return partial(_rewritten, rule, {})


# These are no closures: one that calls itself is a cycle, which only the collector frees.
def _rewritten(rule: Callable[[Expr], Expr], done: dict[Expr, Expr], node: Expr) -> Expr:
    if node not in done:
        done[node] = rule(rebuild(node, [_rewritten(rule, done, x) for x in node.operands]))
    return done[node]


def _substituted(leaves: set[Var | Buffer], done: dict[Expr, Expr], node: Expr) -> Expr:
    if leaves.isdisjoint(node.free):
        return node
    if node not in done:
        done[node] = rebuild(node, [_substituted(leaves, done, x) for x in node.operands])
    return done[node]


def _unseen(node: Expr, seen: set[Expr]) -> Iterator[Expr]:
    seen.add(node)
    for operand in node.operands:
        if operand not in seen:
            yield from _unseen(operand, seen)
    yield node


def substituter(bindings: Mapping[Var, Index] | Mapping[Expr, Index]) -> Callable[[Expr], Expr]:
    """A function that replaces the given variables or slots, all at once."""
    done: dict[Expr, Expr] = {
        leaf: value if isinstance(value, Expr) else values.constant(value, leaf.type)
        for leaf, value in bindings.items()
    }
    return partial(_substituted, {leaf for node in bindings for leaf in node.free}, done)


def substitute(value: Index, bindings: Mapping[Var, Index] | Mapping[Expr, Index]) -> Expr:
    return substituter(bindings)(value if isinstance(value, Expr) else arith.as_index(value))


def nodes_of(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every distinct node under the roots, operands before their users."""
    seen: set[Expr] = set()
    for root in roots:
        if root not in seen:
            yield from _unseen(root, seen)


def loaded_indices(value: Index) -> list[LoadedIndex]:
    nodes = nodes_of([value] if isinstance(value, Expr) else [])
    return [node for node in nodes if isinstance(node, LoadedIndex)]


def split_linear(value: Index, var: Expr) -> tuple[Index, Expr] | None:
    """`step, rest` with `value = step * var + rest`; None if the step depends on `var`."""
    terms, constant = arith.terms_of(value)
    steps: list[tuple[Index, int]] = []
    for atom in [atom for atom in terms if not var.free.isdisjoint(atom.free)]:
        cofactor = arith.cancel(atom, var)
        if cofactor is None or not var.free.isdisjoint(cofactor.free):
            return None
        steps.append((cofactor, terms.pop(atom)))
    return arith.plain(arith.weighted_sum(steps)), arith.from_terms(terms, constant)


def without_round_trips(term: Expr) -> Expr:
    """A value that was widened and is narrowed again is itself."""

    def rule(x: Expr) -> Expr:
        if isinstance(x, Cast) and isinstance(inner := x.operand, Cast):
            is_widened = inner.type.kind is x.type.kind and inner.type.bits > x.type.bits
            return inner.operand if is_widened and inner.operand.type is x.type else x
        return x

    return rewriter(rule)(term)
