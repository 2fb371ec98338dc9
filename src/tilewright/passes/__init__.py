"""Passes: each maps a kernel to one with the same results. `pipeline` gives their order."""
