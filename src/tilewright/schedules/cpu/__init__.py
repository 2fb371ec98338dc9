"""Kernels for threads that stage in their own caches. Each has a folder."""
