"""Grouped products, in which each run of rows meets a matrix of its own."""
