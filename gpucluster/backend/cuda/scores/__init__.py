"""Clustering scores in CUDA."""
