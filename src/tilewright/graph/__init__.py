"""A whole network as a few kinds of node, and the launches and memory that compute it.

An importer builds nodes with `graph.ops`. `graph.partition` cuts them into problems.
"""
