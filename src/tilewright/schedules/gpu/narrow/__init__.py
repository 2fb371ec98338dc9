"""Products with 4-bit or 8-bit weights, which are unpacked into a matrix instruction's operand."""
