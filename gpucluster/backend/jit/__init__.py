"""Numba compilation, SIMD types and the thread pool, for CPU and host kernels."""
