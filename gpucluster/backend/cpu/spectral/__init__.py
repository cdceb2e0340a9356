"""Spectral clustering on the CPU."""
