"""`DistancePrimitives` on CuPy arrays (protocols/distance.py)."""

import numpy as np

from ...matrix import Array
from ...metric import Metric
from ...packing import L2_EXPANDED_16BIT, L2_UNEXPANDED, get_unexpanded_op
from ...points import Points
from ...protocols.distance import HamerlyBounds
from ..primitives import reductions
from ..primitives.reductions import compute_inverse_norms
from . import argmin, pack, pairwise, sparse
from .pack import pack_rows
from .sparse import compute_paired_rdists, dense_to_csr

__all__ = [
    "compute_argmin",
    "compute_assigned_rdists",
    "compute_inverse_norms",
    "compute_paired_rdists",
    "compute_pairwise_distances",
    "dense_to_csr",
    "pack_rows",
    "select_approx_distance_op",
    "select_pairwise_distance_op",
    "update_labels_and_bounds",
]


def select_approx_distance_op(X: Points) -> int:
    distance_op = get_unexpanded_op(X.metric)
    is_eligible = (
        distance_op == L2_UNEXPANDED and X.coordinates.shape[1] >= pack.MIN_FEATURES_FOR_HALF
    )
    return L2_EXPANDED_16BIT if is_eligible and argmin.has_tensor_cores(X.backend) else distance_op


def select_pairwise_distance_op(metric: Metric, n_features: int, dtype: np.dtype) -> int:
    return get_unexpanded_op(metric)


def compute_pairwise_distances(X: Points, Y: Points, n_batches: int) -> Array:
    return (
        sparse.compute_pairwise_distances(X, Y)
        if X.is_sparse
        else pairwise.compute_pairwise_distances(X, Y, n_batches)
    )


def compute_argmin(X: Points, Y: Points) -> Array:
    module = sparse if X.is_sparse else argmin
    return module.compute_argmin(X, Y)


def update_labels_and_bounds(
    X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
) -> None:
    module = sparse if X.is_sparse else argmin
    module.update_labels_and_bounds(X, Y, previous, bounds)


def compute_assigned_rdists(X: Points, Y: Points, labels: Array) -> Array:
    module = sparse if X.is_sparse else reductions
    return module.compute_assigned_rdists(X, Y, labels)
