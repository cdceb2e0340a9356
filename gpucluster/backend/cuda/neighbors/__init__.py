"""Neighbor search in CUDA."""
