"""The parameters that `fit` and `choose-k` derive from the data, where no flag sets them."""

import argparse
import warnings
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np
from sklearn.base import clone

from .. import kneighbors
from ..cluster import linkage
from ..selection.refinement import refine_kmeans
from .algorithms import get_explicit_parameters
from .output.summary import sample_rows

Settings = dict[str, Any]

_MAX_N_INIT = 10
_MAX_REFITS = 200
# Budgets for the work of one iteration: n_samples * n_clusters * (n_features + _DISTANCE_OVERHEAD).
_START_BUDGET = 2**28
_REFIT_BUDGET = 2**33
_DISTANCE_OVERHEAD = 8

_SAMPLE_ROWS = 2000
_MAX_ROWS_FOR_DENSE_KERNEL = 20_000  # a kernel takes quadratic time
_MIN_RELATIVE_CLUSTER_SIZE = 0.1  # of the mean size
_MIN_SUBCLUSTERS = 200

# Each kernel is exp(-gamma * sum of these terms), which grows with this power of the distance.
_KERNEL_TERMS = {
    "rbf": (lambda x, y: (x - y) ** 2, 2),
    "laplacian": (lambda x, y: abs(x - y), 1),
    "chi2": (lambda x, y: (x - y) ** 2 / np.where(x + y > 0, x + y, 1), 2),
}


def fit_with_defaults(model: Any, X: Any, options: argparse.Namespace) -> tuple[Any, Settings]:
    """Return the fitted model, and the values that the command chose for it, by flag name."""
    explicit = get_explicit_parameters(options)
    if options.algorithm in ("kmeans", "minibatch-kmeans"):
        return _fit_kmeans(model, X, explicit, getattr(options, "refine", None))
    if options.algorithm == "spectral":
        return _fit_spectral(model, X, explicit, options.seed)
    settings: Settings = {}
    if options.algorithm == "dbscan" and "eps" not in explicit:
        settings["eps"] = _estimate_eps(model, X, options.seed)
    elif options.algorithm == "birch" and "threshold" not in explicit and model.n_clusters:
        settings["threshold"] = _estimate_threshold(model, X, options.seed)
    elif options.algorithm == "agglomerative" and "linkage" not in explicit:
        settings["linkage"] = model.linkage
    return model.set_params(**settings).fit(X), settings


def _fit_kmeans(
    model: Any, X: Any, explicit: Settings, refine: bool | None
) -> tuple[Any, Settings]:
    step_work = len(X) * model.n_clusters * (X.shape[1] + _DISTANCE_OVERHEAD)
    settings: Settings = {}
    if "n_init" not in explicit:
        settings["n_init"] = max(1, min(_MAX_N_INIT, _START_BUDGET // step_work))
    model.set_params(**settings).fit(X)
    max_refits = _MAX_REFITS
    if refine is None:
        max_refits = min(max_refits, _REFIT_BUDGET // step_work)
        refine = settings["refine"] = "n_init" not in explicit and max_refits > 0
    return refine_kmeans(model, X, max_refits) if refine else model, settings


def _fit_spectral(model: Any, X: Any, explicit: Settings, seed: int) -> tuple[Any, Settings]:
    """Fit a kernel of the data's local width, or a neighbor graph where that isolates outliers."""
    if "gamma" in explicit or model.affinity not in _KERNEL_TERMS:
        return model.fit(X), {}
    graph_settings = {"affinity": "nearest_neighbors"}
    can_use_graph = "affinity" not in explicit and len(X) > model.n_neighbors
    candidates: list[Settings] = [graph_settings] if can_use_graph else []
    if len(X) <= _MAX_ROWS_FOR_DENSE_KERNEL or not can_use_graph:
        gamma = _estimate_gamma(model, X, seed)
        candidates.insert(0, {"affinity": model.affinity, "gamma": gamma})
    fits = []
    for settings in candidates:
        with warnings.catch_warnings(record=True) as caught_warnings:
            fitted = clone(model).set_params(**settings).fit(X)
        sizes = np.bincount(np.asarray(fitted.labels_))
        fits.append((sizes.min(), fitted, settings, caught_warnings))
        if sizes.min() >= max(2, _MIN_RELATIVE_CLUSTER_SIZE * sizes.mean()):
            break
    _, fitted, settings, caught_warnings = max(fits, key=lambda fit: fit[0])
    for warning in caught_warnings:
        # Under the derived gamma, only well-separated clusters are separate components.
        if "gamma" not in settings or "not fully connected:" not in str(warning.message):
            warnings.warn(warning.message, stacklevel=1)
    return fitted, settings


def _sample_rows(X: Any, seed: int, max_rows: int = _SAMPLE_ROWS) -> np.ndarray:
    return np.asarray(sample_rows(X, np.ones(len(X), bool), seed, max_rows)[0], np.float64)


def _round_up(value: float, default: float) -> float:
    """Round to 3 digits, so the printed value reproduces the fit. `default` replaces 0 and inf."""
    if not 0 < value < np.inf:
        return default
    return float(Context(3, ROUND_CEILING).create_decimal(f"{value:.12g}"))


def _estimate_gamma(model: Any, X: Any, seed: int) -> float:
    """Give a near neighbor the weight exp(-2) for the median row, and over exp(-12) for 99%.

    The second bound keeps sparse clusters connected beside dense ones. It also holds for all but
    the `n_clusters - 1` longest edges of the spanning tree, so that no cut is arbitrary.
    """
    rows = np.unique(_sample_rows(X, seed), axis=0)
    if len(rows) < 2:
        return model.gamma
    cluster_size = len(rows) // model.n_clusters
    rank = max(1, min(7, cluster_size // 2), cluster_size // 20)
    lengths, indices = kneighbors(rows, k=rank + 1, device=model.device)
    edge_lengths = linkage(rows, "single", device=model.device)[:, 2]
    compute_terms, power = _KERNEL_TERMS[model.affinity]
    with np.errstate(all="ignore"):
        exponents = compute_terms(rows, rows[indices[:, -1]]).sum(axis=1)
        median, upper = np.quantile(exponents, [0.5, 0.99])
        gap = edge_lengths[-model.n_clusters :][0] / np.median(lengths[:, -1])
        upper = max(upper, median * gap**power) if len(rows) > model.n_clusters else upper
        return _round_up(min(2 / median, 12 / upper), model.gamma)


def _estimate_eps(model: Any, X: Any, seed: int) -> float:
    """Return Tukey's upper fence of the core distances, so that only outliers are not core."""
    rows = _sample_rows(X, seed)
    search_options = {"metric": model.metric, "device": model.device}
    if model.metric == "minkowski" and model.p:
        search_options["p"] = model.p
    rank = min(max(2, model.min_samples), len(X))
    core_distances = kneighbors(rows.astype(X.dtype), X, rank, **search_options)[0][:, -1]
    lower, upper = np.quantile(core_distances.astype(np.float64), [0.25, 0.75])
    eps = upper + 1.5 * (upper - lower)
    if eps == 0 and len(rows := np.unique(rows, axis=0)) > 1:  # most rows have enough duplicates
        eps = np.median(kneighbors(rows, k=2, **search_options)[0][:, -1]) / 2
    return _round_up(eps, model.eps)


def _estimate_threshold(model: Any, X: Any, seed: int) -> float:
    """Return a subcluster radius that leaves many subclusters for each final cluster."""
    subcluster_count = max(_MIN_SUBCLUSTERS, 10 * model.n_clusters)
    rows = np.unique(_sample_rows(X, seed, 3 * subcluster_count), axis=0)
    if len(rows) < 2:
        return model.threshold
    rank = round(len(rows) / subcluster_count)
    distances = kneighbors(rows, k=max(1, rank) + 1, device=model.device)[0][:, -1]
    # With too few rows to summarize, stay below the radius of the closest pair.
    radius = 0.7 * np.median(distances) if rank else 0.4 * distances.min()
    return _round_up(radius, model.threshold)
