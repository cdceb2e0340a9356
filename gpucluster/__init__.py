"""Exact, reproducible clustering with scikit-learn's API, on NVIDIA GPUs and laptops."""

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi, and imported on first use: scikit-learn and Numba would
# delay `--help` by a second.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from gpucluster import *` must not import Matplotlib or bind these generic names.
__all__ = sorted(set(_names) - {"persistence", "plots", "quantize", "selection"})
