"""Labels from an embedding, by rotating it until each row is close to one axis."""

from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array
from ...backend.protocols.spectral import pad_to_block

_MAX_ROTATIONS = 21


def assign_labels_discretize(
    backend: Backend, embedding: Array, random_state: np.random.RandomState
) -> Array:
    """Yu and Shi (2003): alternate between the nearest axes and the best rotation for them."""
    xp = backend.xp
    n_samples, n_clusters = embedding.shape
    rows = pad_to_block(
        xp, _normalize_vectors(xp, _normalize_vectors(xp, embedding, axis=0), axis=1)
    )
    # A zero row is orthogonal to all others, but cannot be an axis.
    overlap = xp.where((rows != 0).any(axis=1), 0.0, np.inf)
    axes = [backend.to_host(rows[int(random_state.randint(n_samples))])]
    while len(axes) < n_clusters:
        overlap += xp.abs((rows * backend.to_device(axes[-1])).sum(axis=1))
        axes.append(backend.to_host(rows[int(overlap.argmin())]))
    rotation = np.transpose(axes)[:n_clusters]
    previous_objective = None
    for _ in range(_MAX_ROTATIONS):
        labels = _rotate_rows(backend, rows, rotation).argmax(axis=1)
        members = (labels[:, None] == xp.arange(rows.shape[1])).astype(np.float64)
        gram = backend.to_host(backend.spectral.compute_gram_matrix([rows], members))
        sums = gram[:n_clusters, :n_clusters]
        U, singular_values, Vt = np.linalg.svd(sums)
        if singular_values.sum() == previous_objective:
            break
        rotation = U @ Vt
        previous_objective = singular_values.sum()
    return labels


def assign_labels_cluster_qr(backend: Backend, embedding: Array) -> Array:
    """Damle, Minden and Ying (2019): the axes lie nearest to the pivots of a QR factorization."""
    xp = backend.xp
    n_clusters = embedding.shape[1]
    rows = pad_to_block(xp, embedding / xp.abs(embedding).max())
    residuals = rows.copy()
    pivots = []
    for _ in range(n_clusters):
        pivot = int((residuals * residuals).sum(axis=1).argmax())
        pivots.append(backend.to_host(rows[pivot])[:n_clusters])
        direction = _normalize_vectors(xp, residuals[pivot], axis=0)
        residuals -= (residuals * direction).sum(axis=1, keepdims=True) * direction
    U, _, Vt = np.linalg.svd(np.transpose(pivots))
    return xp.abs(_rotate_rows(backend, rows, U @ Vt)).argmax(axis=1)


def _normalize_vectors(xp: Any, values: Array, axis: int) -> Array:
    lengths = xp.sqrt((values * values).sum(axis=axis, keepdims=True))
    return values / (lengths + (lengths == 0))


def _rotate_rows(backend: Backend, rows: Array, rotation: np.ndarray) -> Array:
    padded = np.pad(rotation, (0, rows.shape[1] - len(rotation)))
    return backend.spectral.multiply_blocks([rows], backend.to_device(padded))[:, : len(rotation)]
