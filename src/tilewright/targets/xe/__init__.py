"""Intel Xe GPUs: capability tables, which the interpreter can run."""
