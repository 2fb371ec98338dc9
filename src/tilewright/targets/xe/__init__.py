"""Intel Xe GPUs: capability tables, an OpenCL C emitter, and a launcher through pyopencl."""
