"""Maps and reductions with no product, each row by one subgroup or a few."""
