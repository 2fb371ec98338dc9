"""The staged contraction for CPUs: blocks are copied into a thread's cache, and multiplied there."""
