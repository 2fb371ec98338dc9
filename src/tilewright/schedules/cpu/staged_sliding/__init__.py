"""The sliding kernel, on blocks that are first copied into a thread's cache."""
