"""The checks of the iterative solvers: spectral embedding and affinity propagation."""

import numpy as np
from scipy import sparse

from ..algorithms.affinity_propagation.message_passing import refine_exemplars
from ..algorithms.spectral.affinities import (
    DenseAffinity,
    Kernel,
    build_kernel_affinity,
    build_precomputed_affinity,
)
from ..algorithms.spectral.embedding import compute_embedding
from ..algorithms.spectral.lobpcg import ConvergenceCriteria
from ..backend import Backend
from ..backend.interop import read_matrix
from ..backend.matrix import CsrMatrix
from .reference import (
    HIGH_DIMENSIONAL,
    LOW_DIMENSIONAL,
    LOW_DIMENSIONAL_FLOAT64,
    compare_values,
    compute_distances,
    label_mismatches,
    make_stall_guard,
)

_EIGENVECTOR_COUNT = 3
_MESSAGE_STEP_COUNT = 8


def check_spectral(backend: Backend) -> None:
    # These cover the float32 tiles, the float64 tiles, and the stored matrix.
    for row_format, row_count in (
        (LOW_DIMENSIONAL, 150),
        (LOW_DIMENSIONAL_FLOAT64, 70),
        (HIGH_DIMENSIONAL, 110),
    ):
        X = row_format.make_rows(row_count)
        gamma = 0.5 / row_format.feature_count
        matrix = row_format.upload_rows(X, backend)
        with label_mismatches(row_format):
            affinity = build_kernel_affinity(backend, matrix, Kernel("rbf", gamma, 0, 0))
            _check_embedding(backend, affinity, np.exp(-gamma * compute_distances(X, X) ** 2))
    X = LOW_DIMENSIONAL.make_rows(200)
    distances = compute_distances(X, X)
    is_neighbor = distances <= np.sort(distances)[:, 8:9]
    weights = (is_neighbor | is_neighbor.T) / (1 + distances)
    graph = build_precomputed_affinity(backend, read_matrix(sparse.csr_array(weights), backend))
    _check_embedding(backend, graph, weights)


def _check_embedding(
    backend: Backend, affinity: CsrMatrix | DenseAffinity, weights: np.ndarray
) -> None:
    weights = weights - np.diag(weights.diagonal())
    sqrt_degrees = np.sqrt(weights.sum(axis=1, keepdims=True))
    laplacian = np.eye(len(weights)) - weights / sqrt_degrees / sqrt_degrees.T
    expected = np.linalg.eigvalsh(laplacian)[:_EIGENVECTOR_COUNT]
    criteria = ConvergenceCriteria(_EIGENVECTOR_COUNT, 1e-3, make_stall_guard())
    embedding = compute_embedding(backend, affinity, criteria, np.random.default_rng(0))
    name = "graph" if isinstance(affinity, CsrMatrix) else "rbf"
    compare_values(f"{name} eigenvalues", embedding.values, expected, atol=1e-4)
    vectors = backend.to_host(embedding.rows) * sqrt_degrees
    compare_values(f"{name} eigenvector norms", (vectors**2).sum(axis=0), expected * 0 + 1, 1e-4)
    compare_values(f"{name} eigenvectors", laplacian @ vectors, vectors * expected, atol=2e-3)


def check_affinity(backend: Backend) -> None:
    for row_format in LOW_DIMENSIONAL, LOW_DIMENSIONAL_FLOAT64:
        X = row_format.make_rows(300)
        similarities = -(compute_distances(X, X) ** 2)
        np.fill_diagonal(similarities, -1 - np.abs(X[:, 0]))
        similarities = row_format.round_values(similarities)
        matrix = row_format.upload_rows(similarities, backend)
        with label_mismatches(row_format):
            messages = backend.affinity_propagation.create_message_state(
                matrix, -similarities.min(), 0.5, _MESSAGE_STEP_COUNT
            )
            actual = backend.xp.stack(
                [messages.update_messages() for _ in range(_MESSAGE_STEP_COUNT)]
            )
            expected = _compute_evidence(similarities)
            compare_values("messages", actual, expected, atol=100 * row_format.tolerance)
            actual = refine_exemplars(backend, matrix, np.arange(4))[0]
            compare_values("exemplars", actual, _refine_exemplars(similarities, 4))


def _compute_evidence(similarities: np.ndarray) -> np.ndarray:
    """Each row's self-availability plus self-responsibility after each step, at damping 0.5."""
    responsibilities = np.zeros_like(similarities)
    availabilities = np.zeros_like(similarities)
    is_diagonal = np.eye(len(similarities), dtype=bool)
    evidence = []
    for _ in range(_MESSAGE_STEP_COUNT):
        scores = availabilities + similarities
        top_scores = np.sort(scores)[:, -2:]
        best_other = np.where(scores == top_scores[:, 1:], top_scores[:, :1], top_scores[:, 1:])
        responsibilities = (responsibilities + similarities - best_other) / 2
        support = np.where(is_diagonal, responsibilities, responsibilities.clip(0))
        updates = support.sum(axis=0) - support
        updates = np.where(is_diagonal, updates, updates.clip(None, 0))
        availabilities = (availabilities + updates) / 2
        evidence.append((availabilities + responsibilities).diagonal())
    return np.array(evidence)


def _refine_exemplars(similarities: np.ndarray, count: int) -> np.ndarray:
    """The most central member of each cluster around the first `count` rows."""
    labels = similarities[:, :count].argmax(axis=1)
    labels[:count] = np.arange(count)
    is_member = labels == np.arange(count)[:, None]
    return np.sort(np.where(is_member, is_member @ similarities, -np.inf).argmax(axis=1))
