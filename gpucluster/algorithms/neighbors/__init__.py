"""Neighbor search."""
