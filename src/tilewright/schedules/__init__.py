"""A few kernel shapes, written with the builder, and the cost model that picks among them."""
