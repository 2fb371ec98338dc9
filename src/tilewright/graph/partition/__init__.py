"""Cutting a graph into kernels, and choosing where each stored tensor lies."""
