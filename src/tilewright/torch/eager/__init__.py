"""`optimize`: a model on our kernels, with no compiler for the rest of it."""
