"""`scaled_dot_product_attention` on our kernels, and the layers of PyTorch that call it."""
