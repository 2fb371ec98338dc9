"""Kernels for groups of subgroups that share staging memory. Each has a folder."""
