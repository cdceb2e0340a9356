"""Agglomerative clustering in CUDA."""
