"""Agglomerative clustering and BIRCH."""
