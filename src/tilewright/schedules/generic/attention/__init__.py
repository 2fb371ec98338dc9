"""Attention and its gradients, as chains of products whose scores stay in registers."""
