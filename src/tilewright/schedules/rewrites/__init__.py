"""Restatements of a problem that let a faster kernel take it."""
