"""Trials of attention and its gradients."""
