"""Verifies outputs against float64 references and against each other."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from benchmarks.harness.inputs import to_dense
from benchmarks.harness.model import Case, Inputs, InvalidOutputError, Output, Result, Suite

# Allows for the baselines' float32 expanded squares. The test suite checks gpucluster exactly.
_TOLERANCE = 1e-2
_RDIST_METRICS = {"euclidean": "sqeuclidean", "manhattan": "cityblock"}


def _sample_row_indices(case: Case) -> np.ndarray:
    count = min(case.n_samples, max(8, min(256, 2**26 // (case.k * case.n_features))))
    return np.linspace(0, case.n_samples - 1, count).astype(int)


def _compute_rdists(case: Case, rows: Any, centers: np.ndarray) -> np.ndarray:
    """Return squared Euclidean or `case.metric` distances. A zero row has cosine distance 1."""
    return np.nan_to_num(
        cdist(to_dense(rows), centers, _RDIST_METRICS.get(case.metric, case.metric)), nan=1
    )


def _compute_inertia(case: Case, X: Any, centers: np.ndarray, labels: np.ndarray) -> float:
    if sparse.issparse(X):
        X = X.astype(np.float64)
        dots = (X @ centers.T)[np.arange(case.n_samples), labels]
        return float(X.data @ X.data - 2 * dots.sum() + (centers**2).sum(axis=1)[labels].sum())
    order = np.argsort(labels, kind="stable")
    members = np.split(order, np.searchsorted(labels[order], np.arange(1, len(centers))))
    return math.fsum(
        _compute_rdists(case, X[rows], center[None]).sum()
        for rows, center in zip(members, centers, strict=True)
    )


def _verify_assignment(case: Case, X: Any, centers: Any, labels: Any) -> float:
    centers = np.asarray(centers, np.float64)
    labels = np.ravel(labels)
    if centers.shape != (case.k, case.n_features) or not np.isfinite(centers).all():
        raise InvalidOutputError(f"centers are not finite, or have the wrong shape {centers.shape}")
    if len(labels) != case.n_samples or not 0 <= labels.min() <= labels.max() < case.k:
        raise InvalidOutputError("labels out of range")
    rows = _sample_row_indices(case)
    costs = _compute_rdists(case, X[rows], centers)
    if not costs[np.arange(len(rows)), labels[rows]].sum() <= costs.min(axis=1).sum() * (
        1 + _TOLERANCE
    ):
        raise InvalidOutputError("rows are not with their nearest center")
    return _compute_inertia(case, X, centers, labels)


def verify_kmeans_fits(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the mean inertia of `output["fits"]`, a list of `(centers, labels)`."""
    return float(np.mean([_verify_assignment(case, inputs.X, *fit) for fit in output["fits"]]))


def verify_query(case: Case, inputs: Inputs, output: Output) -> float:
    """Verify `output["value"]`: labels, distances or a score of `X` against `initial_centers`."""
    value = output["value"]
    if np.isscalar(value):
        return abs(float(value))  # type: ignore[arg-type]
    if isinstance(value, tuple) or value.ndim == 1:
        labels = value[0] if isinstance(value, tuple) else value
        return _verify_assignment(case, inputs.X, inputs.initial_centers, labels)
    if value.shape != (case.n_samples, case.k):
        raise InvalidOutputError(f"distances have the wrong shape {value.shape}")
    rows = _sample_row_indices(case)
    expected = _compute_rdists(case, inputs.X[rows], inputs.initial_centers)
    actual = value[rows] ** (2 if case.metric == "euclidean" else 1)
    if not np.abs(actual - expected).max() <= _TOLERANCE * expected.mean():
        raise InvalidOutputError("distances differ from float64")
    return float(value.sum(dtype=np.float64))


def verify_seeding(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the mean cost on a fixed sample of `output["rows"]`, a list of seed index arrays."""
    from sklearn.metrics import pairwise_distances_argmin_min

    sample = inputs.X[:: max(1, case.n_samples * case.k // 2**27)]
    costs = []
    for rows in output["rows"]:
        if len(np.unique(to_dense(inputs.X[rows]), axis=0)) != case.k:
            raise InvalidOutputError("the seeds contain duplicates")
        costs.append(np.mean(pairwise_distances_argmin_min(sample, inputs.X[rows])[1] ** 2))
    return float(np.mean(costs))


def cross_check_results(suite: Suite, results: list[Result]) -> list[Result]:
    """Replace each result whose cost disagrees with the others by an error.

    gpucluster's result is valid if any baseline is within `cost_tolerance` of it. A baseline's
    cost may be lower, or higher by ten times the tolerance, since libraries relocate empty
    clusters differently.
    """
    gpucluster_result, *baselines = results
    comparable = [
        baseline for baseline in baselines if not baseline.error and baseline.cost is not None
    ]
    cost_tolerance = suite.cost_tolerance
    if cost_tolerance is None or gpucluster_result.error or not comparable:
        return results

    def reject_result(result: Result, other: Result) -> Result:
        return Result(error=f"wrong: cost {result.cost:.6g} against {other.cost:.6g}")

    if not any(
        math.isclose(baseline.cost, gpucluster_result.cost, rel_tol=cost_tolerance)
        for baseline in comparable
    ):
        return [reject_result(gpucluster_result, comparable[0]), *baselines]
    limit = gpucluster_result.cost * (1 + 10 * cost_tolerance)
    is_valid = [
        bool(baseline.error) or baseline.cost is None or baseline.cost <= limit
        for baseline in baselines
    ]
    return [
        gpucluster_result,
        *(
            p if ok else reject_result(p, gpucluster_result)
            for p, ok in zip(baselines, is_valid, strict=True)
        ),
    ]


def verify_scalar(case: Case, inputs: Inputs, output: Output) -> float:
    """Return `1 + output["value"]`, so that scores near 0 are compared by absolute difference."""
    if not np.isfinite(output["value"]):
        raise InvalidOutputError("the value is not finite")
    return 1 + float(output["value"])
