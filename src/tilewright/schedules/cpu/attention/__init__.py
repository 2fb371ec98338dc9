"""Attention and its gradients on CPUs, with the scores in a thread's cache."""
