"""Convolution and matrix-multiply kernels, generated for the problem in hand."""
