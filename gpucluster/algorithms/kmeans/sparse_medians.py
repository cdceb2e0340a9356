"""Each cluster's weighted median in each column of sparse rows."""

from collections.abc import Iterator

import numpy as np

from ...backend.matrix import Array, indptr_to_rows, slice_rows
from ...backend.points import Points
from ...data.blocks import iter_block_ranges


def compute_sparse_medians(
    X: Points, fixed_point_weights: Array | None, labels: Array, centers: Array
) -> tuple[Array, Array]:
    """The sparse version of `compute_cluster_medians`. A *cell* is one column of one cluster.

    If zeros hold over half of a cell's weight, its median is 0, so few entries need sorting.
    """
    xp = X.backend.xp
    n_clusters = len(centers)
    # CuPy's `add.at` supports uint64 but not int64.
    if fixed_point_weights is None:
        fixed_point_weights = xp.ones(X.n_samples, np.uint64)
    else:
        fixed_point_weights = fixed_point_weights.view(np.uint64)

    def iter_entries() -> Iterator[tuple[Array, Array, Array]]:
        for start, stop in iter_block_ranges(X.n_samples, 16 * X.values_per_row):
            part = slice_rows(X.matrix, start, stop)
            rows = indptr_to_rows(xp, part.indptr, len(part.data))
            cells = (labels[start:stop].astype(np.int64) * X.n_features)[rows] + part.indices
            yield cells, part.data, fixed_point_weights[start:stop][rows]

    cluster_weights = xp.zeros(n_clusters + 1, np.uint64)
    stored_weights = xp.zeros((n_clusters + 1) * X.n_features, np.uint64)
    xp.add.at(cluster_weights, labels, fixed_point_weights)
    for cells, _, entry_weights in iter_entries():
        xp.add.at(stored_weights, cells, entry_weights)
    stored_weights = stored_weights.view(np.int64)
    half_weights = xp.maximum((cluster_weights.view(np.int64) + 1) // 2, 1)
    needs_sorting = (
        stored_weights.reshape(n_clusters + 1, X.n_features) >= half_weights[:, None]
    ).reshape(-1)
    cluster_weights = cluster_weights[:n_clusters].view(np.int64)
    active_cells = xp.flatnonzero(needs_sorting)
    new_centers = xp.where((cluster_weights > 0)[:, None], centers.dtype.type(0), centers)
    if not len(active_cells):
        return new_centers, cluster_weights

    # One additional entry represents each cell's implicit zeros.
    totals = cluster_weights[active_cells // X.n_features]
    parts = [
        (
            active_cells,
            xp.zeros(len(active_cells), X.dtype),
            (totals - stored_weights[active_cells]).view(np.uint64),
        )
    ]
    for entry in iter_entries():
        kept = xp.flatnonzero(needs_sorting[entry[0]])
        parts.append((entry[0][kept], entry[1][kept], entry[2][kept]))
    cells, values, entry_weights = (xp.concatenate(column) for column in zip(*parts, strict=True))
    del parts
    # Enables radix sort.
    cells = xp.searchsorted(active_cells, cells).astype(np.min_scalar_type(len(active_cells)))
    order = xp.argsort(values)
    order = order[entry_weights[order] > 0]
    order = order[xp.argsort(cells[order], kind="stable")]
    # The cumulative sum may wrap around; differences within a cell are still exact.
    cells = cells[order]
    values = values[order]
    entry_weights = entry_weights[order].view(np.int64)
    offsets = xp.searchsorted(cells, xp.arange(len(active_cells), dtype=cells.dtype))
    weight_before = xp.cumsum(entry_weights) - entry_weights
    weight_before = 2 * (weight_before - weight_before[offsets][cells])
    weight_through = weight_before + 2 * entry_weights
    totals = totals[cells]
    lower = values[(weight_before < totals) & (totals <= weight_through)].astype(np.float64)
    upper = values[(weight_before <= totals) & (totals < weight_through)].astype(np.float64)
    medians = xp.where(lower == upper, lower, lower / 2 + upper / 2)
    new_centers.reshape(-1)[active_cells] = medians.astype(new_centers.dtype)
    return new_centers, cluster_weights
