"""Inherently sequential steps, implemented once on NumPy arrays and used by both backends."""
