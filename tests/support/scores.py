"""Label generators and assertions for the silhouette."""

import numpy as np
from numpy.testing import assert_allclose

from gpucluster.metrics import silhouette_samples
from tests.support import reference
from tests.support.distance import get_metric_options
from tests.support.reference import compute_silhouettes


def make_imbalanced_labels(X, k, seed=0):
    """Compact clusters of very unequal sizes, with a few reassigned rows."""
    rng = np.random.default_rng(seed)
    labels = reference.compute_rdists(
        X, X[rng.choice(len(X), k, replace=False)], "manhattan"
    ).argmin(axis=1)
    labels[:4] = k, k + 1, k + 1, labels[-1]
    return labels


def assert_silhouettes_match_reference(X, labels, metric="euclidean", convert=np.asarray):
    expected = compute_silhouettes(
        reference.compute_distances(X, X, metric, **get_metric_options(metric)), labels
    )
    actual = silhouette_samples(convert(X), labels, metric=metric, **get_metric_options(metric))
    assert actual.dtype == (np.float64 if X.dtype == np.float64 else np.float32)
    assert_allclose(actual, expected, rtol=0, atol=1e-9 if X.dtype == np.float64 else 1e-5)
    return expected
