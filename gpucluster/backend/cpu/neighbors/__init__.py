"""Neighbor search on the CPU."""
