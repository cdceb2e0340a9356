"""Affinity propagation on the CPU."""
