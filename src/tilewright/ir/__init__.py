"""Immutable expressions and statements, with their simplifier, prover and printer."""

from tilewright.ir.operators import define_operators

define_operators()
