"""Each cluster's weighted median in each column of rows that do not fit on the device."""

from collections.abc import Iterator

import numpy as np

from ...backend.matrix import Array
from ...backend.points import Points
from ...data.dataset import StreamingDataset
from ...data.weights import Weights

_ROW_COPY_COUNT = 4  # copies of a batch: read, concatenated, and two in kernel scratch memory


def compute_streamed_medians(
    data: StreamingDataset, weights: Weights, labels: np.ndarray, centers: Array
) -> tuple[Array, Array]:
    """The streaming version of `compute_cluster_medians`.

    Each batch holds as many clusters as fit in memory, or as many columns of one large cluster.
    """
    backend = data.backend
    xp = backend.xp
    n_clusters = len(centers)
    labels = labels.astype(np.min_scalar_type(n_clusters))  # enables radix sort
    if weights.host is not None:
        labels[weights.host == 0] = n_clusters
    max_elements = data.plan.budget // (_ROW_COPY_COUNT * max(4, data.plan.dtype.itemsize))
    new_centers = centers.copy()
    cluster_weights = xp.zeros(n_clusters, np.int64)
    max_rows = max_elements // data.n_features
    for clusters, rows in _iter_cluster_batches(labels, n_clusters, max_rows):
        batch_labels = backend.to_device((labels[rows] - clusters.start).astype(np.int32))
        fixed_point_weights = weights.to_fixed_point(rows)
        width = max(1, max_elements // len(rows))
        for first in range(0, data.n_features, width):
            columns = slice(first, first + width)
            part = Points(
                backend, backend.to_device(data.gather_rows_to_host(rows, columns)), data.metric
            )
            old_centers = centers[clusters, columns].copy()
            new_centers[clusters, columns], cluster_weights[clusters] = (
                backend.kmeans.compute_cluster_medians(
                    part, fixed_point_weights, batch_labels, old_centers
                )
            )
    return new_centers, cluster_weights


def _iter_cluster_batches(
    labels: np.ndarray, n_clusters: int, max_rows: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield consecutive clusters with up to `max_rows` rows (or one), and their sorted rows."""
    order = np.argsort(labels, kind="stable")
    offsets = labels[order].searchsorted(np.arange(n_clusters + 1, dtype=labels.dtype))
    first = 0
    while first < n_clusters:
        stop = max(
            first + 1, int(offsets.searchsorted(offsets[first] + max_rows, side="right")) - 1
        )
        if offsets[first] < offsets[stop]:
            yield slice(first, stop), np.sort(order[offsets[first] : offsets[stop]])
        first = stop
