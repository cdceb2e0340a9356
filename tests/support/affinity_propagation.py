"""A float64 reference for affinity propagation, and assertions on its messages."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpucluster.backend import get_backend
from tests.support.datasets import make_data


def iterate_exemplar_evidence(S, damping):
    """Yield `a[k, k] + r[k, k]` after each iteration, indefinitely."""
    S = S.astype(np.float64)
    r = np.zeros_like(S)
    a = np.zeros_like(S)
    is_diagonal = np.eye(len(S), dtype=bool)
    while True:
        second, first = np.sort(a + S)[:, -2:].T
        max_alternatives = np.where(a + S == first[:, None], second[:, None], first[:, None])
        r = r * damping + (S - max_alternatives) * (1 - damping)
        support = np.where(is_diagonal, r, np.maximum(r, 0))
        other_support = support.cumsum(axis=0)[-1] - support
        a = a * damping + np.where(is_diagonal, other_support, np.minimum(other_support, 0)) * (
            1 - damping
        )
        yield a[is_diagonal] + r[is_diagonal]


def make_similarity_matrix(kind, n, dtype=np.float64, quantile=0.5):
    X = make_data(kind, n, 3)
    S = -cdist(X, X, "sqeuclidean")
    np.fill_diagonal(S, np.quantile(S, quantile))
    return S.astype(dtype)


def assert_messages_match_reference(S, damping=0.5, n_iter=6):
    """The CPU sums in the reference's order. A GPU's order changes the last bits."""
    backend = get_backend(None)
    max_magnitude = float(np.abs(S).max())
    messages = backend.affinity_propagation.create_message_state(
        backend.to_device(S), max_magnitude, damping, n_iter
    )
    for _, expected in zip(range(n_iter), iterate_exemplar_evidence(S, damping), strict=False):
        actual = backend.to_host(messages.update_messages())
        if backend.name == "cpu":
            assert_array_equal(actual, expected)
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-10 * max_magnitude)
    return messages


def assert_asymmetric_messages_match_reference():
    assert_messages_match_reference(
        np.random.default_rng(0).standard_normal((150, 150)) - 3 * np.eye(150)
    )
