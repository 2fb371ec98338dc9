"""Whole graphs, drawn from `graph.ops` and run as one plan, with no framework."""
