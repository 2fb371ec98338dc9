"""Inputs of very few channels."""
