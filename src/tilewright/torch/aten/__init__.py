"""Translating ATen's operators into the graph's nodes. Nothing is decided here."""
