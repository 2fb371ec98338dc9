"""Dense products whose operands are read where they lie."""
