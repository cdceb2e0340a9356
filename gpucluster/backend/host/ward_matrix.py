"""Ward's linkage of a few rows from a cost matrix, which avoids high-dimensional centroids."""

import numpy as np

from ..cpu.distance.exact_distance import RowView, make_read_only
from ..cpu.hierarchy.ward_dense import run_dense_rounds
from ..protocols.hierarchy import Merges, NearestClusters, WardClusters


def compute_merges_from_costs(costs: np.ndarray) -> Merges:
    """`costs` are symmetric squared distances. The returned heights are also squared."""
    n_samples = len(costs)
    empty_array = np.empty((len(costs), 0))
    rows = RowView(
        values=make_read_only(empty_array), inverse_norms=np.empty(0), code=0, p=2.0, scale=1.0
    )
    centroids = WardClusters.from_offsets(empty_array, np.ones(n_samples, np.int32))
    matrix = np.full((n_samples, n_samples + -n_samples % 8), np.nan)
    cluster_ids = np.arange(n_samples, dtype=np.int32)
    matrix[:, :n_samples] = costs
    matrix[cluster_ids, cluster_ids] = np.nan
    merges = Merges.allocate_empty(np, n_samples)
    nearest_clusters = NearestClusters.allocate_empty(np, n_samples)
    run_dense_rounds(rows, centroids, matrix, nearest_clusters, cluster_ids, cluster_ids, merges)
    return merges
