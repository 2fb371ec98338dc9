"""Products of a few rows with 4-bit or 8-bit weights, which are unpacked in registers."""
