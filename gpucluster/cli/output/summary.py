"""Summaries of a labeling, as JSON-serializable values for `print_report`."""

from typing import Any

import numpy as np

from ...backend.metric import NATIVE_METRICS
from ...data.blocks import iter_block_ranges
from ...selection.scoring import compute_cluster_means, estimate_scores
from ..preprocessing.features import Features
from ..preprocessing.preprocessor import SPHERICAL_COORDINATES, Preprocessor, compute_unit_vectors

NOISE = -1
_MAX_SAMPLE_ELEMENTS = 2**25


def sample_rows(
    X: Any, mask: np.ndarray, seed: int, max_rows: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows selected by `mask`, subsampled if over the limit, and their mask."""
    count = int(mask.sum())
    row_limit = max_rows or max(2000, _MAX_SAMPLE_ELEMENTS // X.shape[1])
    if count > row_limit:
        is_sampled = np.zeros(count, bool)
        is_sampled[np.random.default_rng(seed).choice(count, row_limit, replace=False)] = True
        mask = mask.copy()
        mask[mask] = is_sampled
    elif count == len(X):
        return X[0:count], mask
    rows = np.empty((min(count, row_limit), X.shape[1]), X.dtype)
    offset = 0
    for start, stop in iter_block_ranges(len(X), X.shape[1]):
        block = X[start:stop][mask[start:stop]]
        rows[offset : offset + len(block)] = block
        offset = offset + len(block)
    return rows, mask


def describe_input(features: Features) -> dict[str, Any]:
    table = features.table
    return {
        "file": table.source,
        "rows": table.n_samples,
        "labelled_rows": features.n_samples,
        "skipped_rows": {reason: len(rows) for reason, rows in table.skipped_rows.items()},
        "missing": features.missing_counts,
        "columns": features.preprocessor.names,
        "scaled": bool(features.preprocessor.means),
        "left_out": {table.names[j]: reason for j, reason in features.selection.excluded.items()},
    }


def describe_clusters(labels: np.ndarray) -> dict[str, Any]:
    sizes = np.bincount(labels[labels >= 0])
    clusters = [{"label": int(i), "size": int(sizes[i])} for i in np.flatnonzero(sizes)]
    noise_count = len(labels) - int(sizes.sum())
    return {
        "clusters": clusters,
        "noise": noise_count,
        "noise_share": noise_count / max(len(labels), 1),
    }


def describe_centers(
    labels: np.ndarray, preprocessor: Preprocessor, X: Any, device: str | None, model: Any = None
) -> dict[str, Any]:
    """Return `describe_clusters` plus centers: `model.cluster_centers_`, or the cluster means."""
    summary = describe_clusters(labels)
    if not (clusters := summary["clusters"]):
        return summary
    centers = getattr(model, "cluster_centers_", None)
    if centers is None or getattr(model, "metric", None) == "cosine":  # normalized, so unitless
        rows = (
            compute_unit_vectors(np.asarray(X))
            if preprocessor.places == SPHERICAL_COORDINATES
            else X
        )
        centers = compute_cluster_means(rows, labels, device)[-len(clusters) :]  # noise comes first
    else:
        centers = np.asarray(centers, np.float64)[[cluster["label"] for cluster in clusters]]
    for cluster, center in zip(clusters, preprocessor.decode_centers(centers), strict=True):
        cluster["centre"] = center
    return summary


def describe_quality(
    X: Any, labels: np.ndarray, metric: str, seed: int, device: str | None, p: float | None = None
) -> dict[str, Any] | None:
    """Return the scores without noise, or `None` unless 1 < n_clusters < n_samples."""
    rows, is_sampled = sample_rows(X, labels >= 0, seed)
    if not 1 < np.count_nonzero(np.bincount(labels[is_sampled])) < len(rows):
        return None
    metric = metric if metric in NATIVE_METRICS else "euclidean"
    scores = estimate_scores(
        rows,
        labels[is_sampled],
        metric=metric,
        metric_params={"p": p} if metric == "minkowski" and p else None,
        euclidean_rows=compute_unit_vectors(rows) if metric == "haversine" else None,
        random_state=seed,
        device=device,
    )
    return {"metric": metric, "rows": len(rows), **scores}
