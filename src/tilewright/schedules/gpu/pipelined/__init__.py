"""Dense products: a group multiplies one tile after another, fed by a pipeline."""
