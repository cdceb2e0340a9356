"""Agglomerative clustering on the CPU."""
