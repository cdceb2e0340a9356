"""Clustering scores on the CPU."""
