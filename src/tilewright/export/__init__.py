"""Kernels as files that a C, CUDA or OpenCL program can use with no Python."""
