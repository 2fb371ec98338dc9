"""Kernels that run on every target. Each has a folder."""
