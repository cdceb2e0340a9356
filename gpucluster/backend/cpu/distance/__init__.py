"""Pairwise distances and argmin on the CPU."""
