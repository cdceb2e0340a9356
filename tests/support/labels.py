"""Comparison of partitions, independent of the numbering of their clusters."""

import numpy as np
from numpy.testing import assert_array_equal


def canonicalize_labels(labels):
    """Renumber clusters in order of first appearance; noise stays -1."""
    new_labels = {-1: -1}
    return np.array(
        [new_labels.setdefault(v, len(new_labels) - 1) for v in np.asarray(labels).tolist()]
    )


def assert_same_partition(actual, expected):
    assert_array_equal(canonicalize_labels(actual), canonicalize_labels(expected))
