"""Local search that moves a fitted k-means model out of a local optimum."""

import math
from contextlib import nullcontext
from typing import Any

from sklearn.base import clone

from ..algorithms.kmeans.swap_heuristic import propose_center_swap
from ..backend import get_backend, use_backend
from ..backend.interop import cache_on_device, read_matrix
from ..backend.metric import parse_metric
from ..data.streaming import plan_stream
from ..inputs import open_local_dataset

_SWAP_ATTEMPTS = 2
_MIN_GAIN = 0.05  # of an average cluster's inertia


def refine_kmeans(model: Any, X: Any, max_refits: float = math.inf) -> Any:
    """Refit `model` on `X` with one center moved while the inertia falls; return the best fit."""
    backend = get_backend(model.device_)
    n_clusters = model.n_clusters
    attempt = 0
    refit_count = 0
    with (
        use_backend(backend),
        nullcontext() if plan_stream([X], backend) else cache_on_device(X, backend),
    ):
        data = open_local_dataset(X, backend, parse_metric(model.metric))
        data.check_finite()
        while (
            attempt < min(_SWAP_ATTEMPTS, n_clusters - 2)
            and refit_count < max_refits
            and 0 < model.inertia_ < math.inf
        ):
            centers = propose_center_swap(
                data, read_matrix(model.cluster_centers_, backend), attempt
            )
            candidate = clone(model).set_params(init=centers, n_init=1).fit(X)
            refit_count += 1
            if candidate.inertia_ < model.inertia_ * (1 - _MIN_GAIN / n_clusters):
                model = candidate
                attempt = 0
            else:
                attempt += 1
    return model
