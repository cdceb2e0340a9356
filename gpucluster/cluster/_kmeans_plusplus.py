"""K-means++ initialization as a standalone function."""

import functools
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._sklearn_compat import validate_params
from ..algorithms.kmeans.initialization import select_kmeans_plusplus_indices
from ..backend import use_backend
from ..backend.interop import convert_output
from ..backend.metric import parse_metric
from ..backend.progress import ignore_progress
from ..inputs import open_dataset, select_client_backend
from ..workloads import estimate_seeding
from ._base_kmeans import KMEANS_METRICS, POSITIVE_INTEGER, check_sample_count


@validate_params(
    {
        "n_clusters": [POSITIVE_INTEGER],
        "random_state": ["random_state"],
        "n_local_trials": [POSITIVE_INTEGER, None],
        "metric": [KMEANS_METRICS],
    },
    prefer_skip_nested_validation=True,
)
def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
    metric: str = "euclidean",
    device: str | None = None,
) -> tuple[Any, Any]:
    """Select rows that are far apart, as initial centers for k-means.

    Each center is the best of `n_local_trials` candidates, sampled in proportion to their
    contribution to the current inertia. Up to 50,000 rows the result equals scikit-learn's; above
    that, the centers are selected from a weighted sample.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    n_clusters : int
        The number of centers to select.
    sample_weight : array of shape (n,), default=None
        The weight of each row. `None` gives every row the weight 1.
    x_squared_norms : array of shape (n,), default=None
        Only its length is validated: distances are computed from differences, not from norms.
    random_state, metric, device
        As in `KMeans`.
    n_local_trials : int, default=None
        The number of candidates for each center. `None` means `2 + int(log(n_clusters))`.

    Returns
    -------
    centers : array of shape (n_clusters, d)
        The selected rows.
    indices : int64 array of shape (n_clusters,)
        Their row indices in `X`.
    """
    estimate_workload = functools.partial(estimate_seeding, n_clusters=n_clusters)
    backend = select_client_backend(X, device, estimate_workload(X))
    with use_backend(backend):
        data = open_dataset(
            X,
            backend,
            parse_metric(metric),
            sample_weight,
            device,
            "sample_weight",
            estimate_workload,
        )
        check_sample_count(data, n_clusters)
        if x_squared_norms is not None and np.shape(x_squared_norms)[:1] != (data.n_samples,):
            raise ValueError(
                f"The length of x_squared_norms must be {data.n_samples}, the number of rows of X."
            )
        weights = data.get_center_weights(data.load_weights())
        random_state = check_random_state(random_state)
        indices = select_kmeans_plusplus_indices(
            data, weights, n_clusters, random_state, ignore_progress, n_local_trials
        )
        centers = data.take_rows(indices).take_dense_rows(backend.xp.arange(len(indices)))
        return convert_output(centers, backend, X), convert_output(indices, backend, X)
