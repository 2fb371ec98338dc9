"""Immutable expressions and statements, with their simplifier, prover and printer."""
