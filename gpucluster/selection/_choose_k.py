"""`choose_k`: fit and score each candidate number of clusters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

from ..algorithms.progress import track_progress
from ..backend import use_backend
from ..backend.interop import cache_on_device
from ..cluster import AgglomerativeClustering, KMeans
from ..cluster._base import DeviceEstimator
from ..cluster._base_kmeans import BaseKMeans
from ..data.streaming import plan_stream
from ..dispatch import select_backend
from ..metrics import Silhouette
from ..workloads import Workload, combine_workloads, estimate_pairs
from ._result import KChoice, explain_choice
from .refinement import refine_kmeans
from .scoring import LabelingScorer

FitFunction = Callable[[Any, Any], tuple[Any, Any]]
"""Takes an unfitted model and `X`; returns the fitted model and its labels."""


def choose_k(
    X: Any,
    ks: Iterable[int],
    estimator: Any = None,
    *,
    refine: bool = True,
    silhouette_rows: int | str | None = "auto",
    random_state: Any = 0,
    verbose: int = 1,
    device: str | None = None,
) -> KChoice:
    """Fit each number of clusters in `ks`, score the fits, and suggest one.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows. They are copied to the device once, or streamed if they exceed the memory
        budget.
    ks : iterable of int
        The candidate numbers of clusters, such as `range(2, 21)`.
    estimator : estimator, default=KMeans()
        Any estimator with `fit_predict` and a parameter `n_clusters` or `n_components`. Clones of
        it are fitted. The silhouette uses its `metric`, if it has one; that must be a string other
        than "precomputed". `AgglomerativeClustering` is fitted once, and cut at each k.
    refine : bool, default=True
        Whether to refit gpucluster's k-means models with one center relocated, as long as the
        inertia decreases. Without this, a local optimum with two centers in one cluster often makes
        the correct k score worse than another.
    silhouette_rows : int, "auto" or None, default="auto"
        The number of random rows that are scored, each against all rows. `None` scores all rows.
        "auto" scores all unless that takes more than about a second for each k.
    random_state : int, RandomState or None, default=0
        Seeds the sampling of those rows, and an estimator whose own `random_state` is `None`.
    verbose : int, default=1
        0 hides the progress bar.
    device : str, default=None
        As in `KMeans`. `None` uses the estimator's device.

    Returns
    -------
    result : KChoice
        The suggested `k`, with `reason`, `table`, `estimator`, `labels` and `plot()`.
    """
    fit_model = partial(_fit_and_refine, refine=refine)
    return compare_ks(X, ks, estimator, fit_model, silhouette_rows, random_state, verbose, device)


def compare_ks(
    X: Any,
    ks: Iterable[int],
    estimator: Any,
    fit_model: FitFunction,
    silhouette_rows: int | str | None,
    random_state: Any,
    verbose: int,
    device: str | None,
) -> KChoice:
    """Run `choose_k` with a caller-supplied `fit_model`."""
    rng = check_random_state(random_state)
    template, k_parameter = _make_template(
        KMeans() if estimator is None else estimator, device, rng
    )
    silhouette = Silhouette(_get_metric(template))
    ks = list(ks) if isinstance(ks, Iterator) else ks  # the estimate iterates over them too
    workload = _estimate_workload(X, ks, template, k_parameter)
    backend = select_backend(device or getattr(template, "device", None), workload)
    with use_backend(backend):
        with nullcontext() if plan_stream([X], backend) else cache_on_device(X, backend):
            scorer = LabelingScorer(X, backend, silhouette, silhouette_rows, rng)
            k_values = _validate_ks(ks, scorer.X.n_samples)
            rows = []
            best = None
            with track_progress(verbose, "Choosing k", len(k_values), "fit") as on_progress:
                fits = _iter_fits(template, k_parameter, k_values, X, fit_model)
                for k, (model, labels) in zip(k_values, fits, strict=True):
                    rows.append({"k": k, **scorer.compute_scores(labels, model)})
                    if rows[-1]["silhouette"] > (rows[best[0]]["silhouette"] if best else -2):
                        best = len(rows) - 1, model, labels
                    on_progress(1)
        del scorer  # lets use_backend release its device memory
    if best is None:
        raise ValueError("Every fit found a single cluster: X may have only one distinct row.")
    table: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    table.update({name: np.array(table[name]) for name in table if name != "sizes"})
    return KChoice(k_values[best[0]], explain_choice(table, best[0]), table, *best[1:])


def _estimate_workload(X: Any, ks: Any, template: Any, k_parameter: str) -> Workload:
    """Estimate the largest fit and its scores. Launch overhead recurs for each k, so do not sum."""
    k_values = [int(k) for k in ks if isinstance(k, Integral)] if isinstance(ks, Iterable) else []
    scores = estimate_pairs("scores", X, metric=_get_metric(template))
    if max(k_values, default=0) < 1 or not isinstance(template, DeviceEstimator):
        return scores
    largest_model = clone(template).set_params(**{k_parameter: max(k_values)})
    largest_model._validate_params()
    return combine_workloads(scores, largest_model._estimate_fit(X))


def _make_template(
    estimator: Any, device: str | None, rng: np.random.RandomState
) -> tuple[Any, str]:
    """Return a clone of `estimator`, and the name of its cluster-count parameter."""
    is_model = hasattr(estimator, "get_params") and not isinstance(estimator, type)
    parameters = estimator.get_params() if is_model else {}
    k_parameter = next(
        (name for name in ("n_clusters", "n_components") if name in parameters), None
    )
    if k_parameter is None or not hasattr(estimator, "fit_predict"):
        raise ValueError(
            "estimator needs fit_predict and a parameter n_clusters or n_components; got "
            f"{estimator!r}. Apply a pipeline's earlier steps to X first."
        )
    template = clone(estimator)
    if device is not None and "device" in parameters:
        template.set_params(device=device)
    if parameters.get("random_state", 0) is None:
        template.set_params(random_state=rng.randint(2**31 - 1))
    return template, k_parameter


def _get_metric(estimator: Any) -> str:
    metric = getattr(estimator, "metric", "euclidean")
    for name, value in ("metric", metric), ("affinity", getattr(estimator, "affinity", "")):
        if isinstance(value, str) and value.startswith("precomputed"):
            raise ValueError(
                f"The scores need rows of features, but the estimator has {name}={value!r}."
            )
    if not isinstance(metric, str):
        raise ValueError(f"The estimator's metric must be a name; got {metric!r}.")
    return metric


def _validate_ks(ks: Iterable[int], n_samples: int) -> list[int]:
    requested = list(ks) if isinstance(ks, Iterable) else []
    if not requested or not all(isinstance(k, Integral) for k in requested):
        raise ValueError(f"ks must list integers, such as range(2, 21); got {ks!r}.")
    k_values = sorted(set(map(int, requested)))
    if k_values[0] < 1 or not 2 <= k_values[-1] < n_samples:
        raise ValueError(
            f"ks must lie between 1 and {n_samples - 1} (n_samples - 1), and reach 2; got "
            f"{k_values[0]} to {k_values[-1]}."
        )
    return k_values


def _iter_fits(
    template: Any, k_parameter: str, k_values: list[int], X: Any, fit_model: FitFunction
) -> Iterator[tuple[Any, Any]]:
    """Yield the model and the labels for each k. A hierarchy is built once and cut at each k."""
    if type(template) is AgglomerativeClustering:
        first_model = clone(template).set_params(n_clusters=k_values[0], distance_threshold=None)
        fitted_model = fit_model(first_model, X)[0]
        yield from (
            (model, model.labels_) for model in map(fitted_model._copy_with_n_clusters, k_values)
        )
        return
    for k in k_values:
        yield fit_model(clone(template).set_params(**{k_parameter: k}), X)


def _fit_and_refine(model: Any, X: Any, refine: bool) -> tuple[Any, Any]:
    labels = model.fit_predict(X)
    if not (refine and isinstance(model, BaseKMeans) and hasattr(model, "labels_")):
        return model, labels
    model = refine_kmeans(model, X)
    return model, model.labels_
