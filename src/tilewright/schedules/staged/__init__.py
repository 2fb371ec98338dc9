"""The staged contraction for CPUs: blocks are multiplied from copies in a thread's cache."""
