"""Escapes the usual local optimum of k-means: two centers in one group, one across two groups."""

import numpy as np

from ...backend.matrix import Array
from ...data.dataset import Dataset, to_result_array
from ...data.shards import RowBlock
from ..distance.pairwise import iter_center_distances
from .centers import make_centers_from_rows


def propose_center_swap(data: Dataset, centers: Array, attempt: int) -> np.ndarray:
    """Merge the pair of clusters with the lowest Ward cost, and split a high-cost cluster.

    `attempt` is the rank of the split cluster by descending cost. It must be at most
    `n_clusters - 3`.
    """
    X = data.reference_points
    backend = data.backend
    xp = backend.xp
    n_clusters = len(centers)
    targets = X.validate_operand(centers, "cluster_centers_")

    def assign_block(block: RowBlock) -> tuple[Array, Array]:
        labels = backend.distance.compute_argmin(block.X, targets)
        rdists = backend.distance.compute_assigned_rdists(block.X, targets, labels)
        return to_result_array(block, labels), to_result_array(block, rdists)

    block_results = zip(*data.map_blocks(assign_block), strict=True)
    labels, costs = (backend.to_device(data.concatenate_results(parts)) for parts in block_results)
    sizes = xp.bincount(labels, minlength=n_clusters) + 2.0**-20

    min_cost_pairs = []
    for rows, merge_costs in iter_center_distances(backend, centers.astype(np.float64) * X.scale):
        # The square root of Ward's cost.
        merge_costs *= xp.sqrt(sizes[rows, None] * sizes / (sizes[rows, None] + sizes))
        row, column = divmod(int(merge_costs.argmin()), n_clusters)
        min_cost_pairs.append((float(merge_costs[row, column]), rows.start + row, column))
    _, freed, kept = min(min_cost_pairs)

    totals = backend.primitives.sum_by_label(costs, labels, n_clusters)
    totals[[freed, kept]] = -1
    members = xp.flatnonzero(labels == int(np.argsort(-totals, kind="stable")[attempt]))
    result = backend.to_host(centers).copy()
    sizes = backend.to_host(sizes)
    if len(members):
        fraction = sizes[freed] / (sizes[freed] + sizes[kept])
        result[kept] = result[kept] * (1 - fraction) + result[freed] * fraction
        position = 3 * len(members) // 4  # far from the center, but no outlier
        row = members[xp.argsort(costs[members], kind="stable")[position : position + 1]]
        result[freed] = backend.to_host(make_centers_from_rows(data, row))[0]
    return result
