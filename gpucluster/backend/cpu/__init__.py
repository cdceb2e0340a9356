"""The primitives on NumPy arrays, with Numba kernels."""
