"""Maps, reductions and any product, with no multiply instruction."""
