"""Rewrites of tile programs. `pipeline` runs them in order."""
