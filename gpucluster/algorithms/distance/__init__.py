"""Pairwise distances and the arg-min."""
