"""Affinity propagation in CUDA."""
