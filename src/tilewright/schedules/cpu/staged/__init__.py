"""Dense products of blocks that are first copied into a thread's cache."""
