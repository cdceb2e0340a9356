"""Spectral clustering in CUDA."""
