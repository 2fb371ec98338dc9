"""Tiles, layouts, grids, views and masks: the algebra of where elements are."""
