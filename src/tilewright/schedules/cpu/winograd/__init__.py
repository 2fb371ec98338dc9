"""The staged kernel, with its blocks multiplied in Winograd's domain."""
