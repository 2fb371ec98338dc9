"""Two matmuls of one input, one of which is an operand of the other's epilogue."""
