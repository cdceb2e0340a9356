"""The expected mutual information of two random labelings (Vinh, Epps and Bailey, 2010).

It depends only on the cluster sizes, so both backends use this host code.
"""

import math

import numpy as np

from ..jit.decorators import jit_kernel
from ..jit.scheduler import WorkRange, dispatch_parallel
from ..jit.threads import ParallelFor

_MIN_RELATIVE_PROBABILITY = 2.0**-70


@jit_kernel
def _compute_expected_terms(
    work_range: WorkRange,
    sizes: np.ndarray,
    other_sizes: np.ndarray,
    n_samples: float,
    out: np.ndarray,
) -> None:
    """`out[i, j]`: the mean of `x * log(x / mean(x))` over the hypergeometric overlap `x`.

    Probabilities follow from their ratios, outwards from the mode, so no factorial is needed.
    """
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        for j in range(other_sizes.size):
            a = sizes[i]
            b = other_sizes[j]
            min_overlap = max(0.0, a + b - n_samples)
            max_overlap = min(a, b)
            mean = a * b / n_samples
            mode = min(max_overlap, max(min_overlap, np.floor((a + 1) * (b + 1) / (n_samples + 2))))
            mass = total = 0.0
            for step in (1, -1):
                x = mode
                probability = 1.0
                while probability > _MIN_RELATIVE_PROBABILITY:
                    if step == 1 or x != mode:
                        mass += probability
                        # Adding `mean - x`, whose expectation is 0, avoids cancellation.
                        deviation = x - mean
                        total += probability * (
                            x * math.log1p(deviation / mean) - deviation if x else mean
                        )
                    if step == 1:
                        probability *= (a - x) * (b - x) / ((x + 1) * (n_samples - a - b + x + 1))
                    else:
                        probability *= x * (n_samples - a - b + x) / ((a - x + 1) * (b - x + 1))
                    x += step
            out[i, j] = total / mass


def compute_expected_mutual_info(sizes: np.ndarray, other_sizes: np.ndarray) -> float:
    """Compute one term per pair of distinct sizes; n rows have fewer than `sqrt(2 n)` sizes."""
    n_samples = float(sizes.sum())
    rows, size_counts = np.unique(sizes.astype(np.float64), return_counts=True)
    columns, other_size_counts = np.unique(other_sizes.astype(np.float64), return_counts=True)
    terms = np.empty((len(rows), len(columns)))
    ParallelFor(len(rows), 400 * len(columns)).run_kernel(
        _compute_expected_terms, rows, columns, n_samples, terms
    )
    return float(((terms * other_size_counts).sum(axis=1) * size_counts).sum()) / n_samples
