"""Rewriting a functional ATen graph to run on our kernels. Both routes share it."""
