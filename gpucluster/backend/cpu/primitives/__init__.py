"""Reductions, sorting, label counts and union-find on the CPU."""
