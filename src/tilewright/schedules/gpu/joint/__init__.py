"""Two products in one tile, one of which is an operand of the other's epilogue."""
