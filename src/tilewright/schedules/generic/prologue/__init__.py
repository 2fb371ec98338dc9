"""Products whose operands are computed as they are read, such as weights that are dequantised."""
