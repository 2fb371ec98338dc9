"""What kernels' cost models share."""
