"""The `pipelined` and `halo` kernels, as they also sum their own result."""
