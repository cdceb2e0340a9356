"""Pairwise distances and the arg-min in CUDA."""
