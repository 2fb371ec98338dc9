"""Overlapping windows, staged once with their border."""
