"""Unsupervised scores, as functions."""

from collections.abc import Callable
from typing import Any

from ._scorers import CalinskiHarabasz, DaviesBouldin, Silhouette


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: str | Callable[..., float] = "euclidean",
    device: str | None = None,
    **kwds: Any,
) -> Any:
    """Compute how much closer each row is to its own cluster than to the nearest other one.

    The silhouette is `(b - a) / max(a, b)`, where `a` is the row's mean distance to the other rows
    of its cluster and `b` is the minimum of its mean distances to another cluster. It is 0 in a
    singleton cluster. Each value is within 1e-9 of the float64 definition for float64 input, and
    1e-5 for float32. Memory is linear in the number of rows. Time is quadratic, but linear for
    "cosine" and "sqeuclidean".

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d), or (n, n) if `metric` is "precomputed"
        The input rows.
    labels : array of shape (n,)
        The cluster labels: from 2 to n - 1 distinct numbers, strings or categories. Noise counts as
        a cluster.
    metric : str or callable, default="euclidean"
        As in `pairwise_distances`. A callable receives float64 rows.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.
    **kwds
        Keyword arguments of the metric.

    Returns
    -------
    values : array of shape (n,)
        From -1 to 1. float32 unless `X` is float64 or holds integers.
    """
    return Silhouette(metric, metric_params=kwds, device=device).samples(X, labels)


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str | Callable[..., float] = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    device: str | None = None,
    **kwds: Any,
) -> float:
    """Compute the mean of `silhouette_samples`.

    Parameters
    ----------
    X, labels, metric, device, **kwds
        As in `silhouette_samples`.
    sample_size : int, default=None
        Score only this many randomly sampled rows, against each other. `None` uses all rows.
    random_state : int, RandomState or None, default=None
        Seeds the sampling.

    Returns
    -------
    score : float
        From -1 to 1; higher is better.
    """
    options = {"sample_size": sample_size, "random_state": random_state, "device": device}
    return Silhouette(metric, metric_params=kwds, **options).score(X, labels)


def calinski_harabasz_score(X: Any, labels: Any, *, device: str | None = None) -> float:
    """Compute the ratio of the between-cluster variance to the within-cluster variance.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    labels, device
        As in `silhouette_samples`.

    Returns
    -------
    score : float
        Higher is better. It is 1 if the within-cluster variance is zero.
    """
    return CalinskiHarabasz(device=device).score(X, labels)


def davies_bouldin_score(X: Any, labels: Any, *, device: str | None = None) -> float:
    """Compute the mean, over the clusters, of the maximum overlap with another cluster.

    The overlap of two clusters is the sum of their mean distances to their own centroids, divided
    by the distance between the centroids. If clusters with nonzero dispersion share a centroid, the
    score is infinite, with a warning.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    labels, device
        As in `silhouette_samples`.

    Returns
    -------
    score : float
        Lower is better; the minimum is 0.
    """
    return DaviesBouldin(device=device).score(X, labels)
