"""Agglomeration in rounds, for any reducible linkage.

Under such a linkage, a union is no nearer to a third cluster than the nearer of its parts. So all
reciprocal nearest neighbors can merge at once, and a cluster's nearest neighbor stays valid until
one of the two merges. `backend/protocols/hierarchy.py` defines the terms.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array
from ...backend.progress import ProgressCallback
from ...backend.protocols.hierarchy import (
    Linkage,
    Merges,
    NearestClusters,
    NearestClusterUpdates,
    SupportsFinalRounds,
)
from ...data.duplicates import UniqueRows

MAX_SPARSE_ROUNDS = 8
"""After this many consecutive rounds with few queries, the merges count as sequential."""

MIN_CLUSTERS_FOR_SEQUENTIAL = 300
"""Above the limit of any `SupportsFinalRounds`, so all devices switch and break ties alike."""

_CLUSTERS_PER_SPARSE_QUERY = 16

SequentialRounds = Callable[[NearestClusters, Array, Array, Merges], bool]
"""Like `SupportsFinalRounds.run_final_rounds`, but it reports its own progress."""


def merge_in_rounds(
    backend: Backend,
    n_clusters: int,
    linkage: Linkage,
    on_progress: ProgressCallback,
    min_pair_count: int = 0,
    run_sequentially: SequentialRounds | None = None,
) -> Merges:
    """Merge `n_clusters` clusters into one. The heights are the linkage's costs.

    `on_progress` counts merges. A round with fewer than `min_pair_count` merges ends the loop
    early; with that option, a cluster may be its own nearest neighbor. `run_sequentially` may take
    over the remaining rounds once each of them queries few clusters.
    """
    xp = backend.xp
    merges = Merges.allocate_empty(xp, n_clusters)
    nearest = NearestClusters.allocate_empty(xp, n_clusters)
    active_ids = query_ids = xp.arange(n_clusters, dtype=np.int32)
    sparse_round_count = 0
    max_offered_count = n_clusters
    while (previous_count := len(active_ids)) > 1:
        if isinstance(linkage, SupportsFinalRounds) and linkage.run_final_rounds(
            nearest, query_ids, active_ids, merges
        ):
            on_progress(previous_count - 1)
            break
        is_sparse = (
            0 < len(query_ids) * _CLUSTERS_PER_SPARSE_QUERY < previous_count <= max_offered_count
        )
        sparse_round_count = sparse_round_count + 1 if is_sparse else 0
        if (
            run_sequentially
            and sparse_round_count > MAX_SPARSE_ROUNDS
            and previous_count >= MIN_CLUSTERS_FOR_SEQUENTIAL
        ):
            if run_sequentially(nearest, query_ids, active_ids, merges):
                break
            max_offered_count = previous_count // 2
        if len(query_ids):
            updates = NearestClusterUpdates(
                query_ids, *linkage.find_nearest_clusters(query_ids, active_ids)
            )
        else:
            updates = _force_min_cost_pair(xp, nearest, active_ids)
        query_ids, active_ids = backend.hierarchy.merge_reciprocal_neighbors(
            nearest, updates, active_ids, merges
        )
        if len(active_ids) < previous_count:
            new_merges = slice(n_clusters - previous_count, n_clusters - len(active_ids))
            linkage.merge_clusters(merges.first[new_merges], merges.second[new_merges])
            on_progress(previous_count - len(active_ids))
        if previous_count - len(active_ids) < min_pair_count:
            return Merges(*(column[: n_clusters - len(active_ids)] for column in merges))
    return merges


def _force_min_cost_pair(
    xp: Any, nearest: NearestClusters, active_ids: Array
) -> NearestClusterUpdates:
    """Rounding, or a tie with a newer cluster, can leave cycles but no reciprocal pair."""
    min_cost_id = active_ids.take(nearest.costs.take(active_ids).argmin().reshape(1))
    return NearestClusterUpdates(
        nearest.neighbors.take(min_cost_id), min_cost_id, nearest.costs.take(min_cost_id)
    )


def prepend_duplicate_merges(xp: Any, unique_rows: UniqueRows, merges: Merges) -> Merges:
    """Map merges of unique rows to all rows. Duplicates first merge with their original at 0."""
    first_indices = unique_rows.indices.astype(np.int32)
    originals = first_indices.take(unique_rows.inverse)
    duplicates = xp.flatnonzero(originals != xp.arange(len(originals), dtype=np.int32))
    return Merges(
        xp.concatenate([originals.take(duplicates), first_indices.take(merges.first)]),
        xp.concatenate([duplicates.astype(np.int32), first_indices.take(merges.second)]),
        xp.concatenate([xp.zeros(len(duplicates)), merges.heights]),
    )
