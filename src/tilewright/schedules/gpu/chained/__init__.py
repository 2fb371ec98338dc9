"""Two matmuls whose hidden result stays in registers."""
