"""Reductions, sorting, label counts and union-find in CUDA."""
