"""The centroids of a labeling, and the scores that are computed from them."""

import numpy as np

from ...backend.matrix import Array
from ...backend.points import Points, cached_property
from ...data.dataset import Dataset, PartialSum, as_dataset, reduce_partial_sums
from ...data.labels import Labels
from ...data.shards import RowBlock, make_cache_key
from ...data.weights import Weights, to_float_or_inf
from ..distance.pairwise import iter_center_distances
from ..kmeans.centers import compute_exact_means, make_centers_from_rows


def check_label_length(row_count: int, labels: Labels) -> None:
    if labels.n_samples != row_count:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {row_count} rows and labels has "
            f"{labels.n_samples}."
        )


def check_cluster_count(labels: Labels) -> None:
    if not 1 < labels.n_clusters < labels.n_samples:
        reason = (
            "a single cluster has no score"
            if labels.n_clusters < 2
            else "each row is its own cluster"
        )
        raise ValueError(
            f"Number of labels is {labels.n_clusters}. "
            f"Valid values are 2 to n_samples - 1 (inclusive): {reason}."
        )


class CentroidStatistics:
    """Statistics of labeled Euclidean rows. Distances are multiplied by the rows' `scale`."""

    def __init__(self, X: Points | Dataset, labels: Labels) -> None:
        self.data = data = as_dataset(X)
        backend = data.backend
        xp = backend.xp
        self.X = data.reference_points
        self.labels = labels
        self.weights = data.get_uniform_weights()
        means = compute_exact_means(data, labels, self.weights)[0]
        # The mean of equal values can differ from them by rounding, giving a nonzero spread.
        first_indices = backend.to_device(labels.first_indices)
        members = make_centers_from_rows(data, first_indices).astype(np.float64)
        means = xp.where(
            xp.abs(members / 2 - means / 2) <= xp.abs(means) * 2.0**-53, members, means
        )
        self._task_args = (make_cache_key(), labels, means)
        self.means = means * self.X.scale

    @cached_property
    def within_dispersion(self) -> float:
        return reduce_partial_sums(
            self.data.backend, self.data.map_blocks(_sum_squared_distances, *self._task_args)
        )

    def compute_inertia(self) -> float:
        return to_float_or_inf(self.weights.to_inertia(self.X, self.within_dispersion))

    def compute_calinski_harabasz(self) -> float:
        n_samples = self.data.n_samples
        n_clusters = self.labels.n_clusters
        sizes = self.X.backend.to_device(self.labels.sizes)
        if self.within_dispersion == 0:
            return 1.0
        offsets = self.means - self.means[int(self.labels.sizes.argmax())]
        offsets -= (offsets * sizes[:, None]).sum(axis=0) / n_samples
        between_dispersion = float(((offsets * offsets).sum(axis=1) * sizes).sum())
        between_variance = between_dispersion / (n_clusters - 1)
        return between_variance / self.within_dispersion * (n_samples - n_clusters)

    def compute_davies_bouldin_ratios(self) -> np.ndarray:
        """Return each cluster's maximum ratio of summed spreads to centroid distance."""
        backend = self.X.backend
        xp = backend.xp
        labels = self.labels
        totals = sum(self.data.map_blocks(_sum_distances_by_cluster, *self._task_args))
        spreads = backend.to_device(totals / labels.sizes)
        ratios = xp.empty(labels.n_clusters)
        rounding_errors = (xp.sqrt((self.means * self.means).sum(axis=1)) + 2 * spreads) * 2.0**-51
        for rows, center_distances in iter_center_distances(backend, self.means):
            spread_sums = spreads[rows, None] + spreads
            # Centroids that differ only by rounding coincide. If both spreads are 0, so is the
            # ratio.
            center_distances *= center_distances > rounding_errors[rows, None]
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                ratios[rows] = xp.where(spread_sums > 0, spread_sums / center_distances, 0.0).max(
                    axis=1
                )
        return backend.to_host(ratios)


def _compute_centroid_rdists(
    block: RowBlock, cache_key: int, labels: Labels, means: Array
) -> Array:
    X = block.X
    backend = block.backend

    def compute_rdists() -> Array:
        return backend.distance.compute_assigned_rdists(
            X, X.wrap_operand(backend.to_device(means)), labels.get_block_codes(block)
        )

    if block.is_resident:
        return block.get_or_compute("rdists", cache_key, compute_rdists)
    return compute_rdists()


def _sum_squared_distances(
    block: RowBlock, cache_key: int, labels: Labels, means: Array
) -> PartialSum:
    uniform_weights = Weights(block.backend, block.n_samples, None)
    return PartialSum.from_block(
        block, _compute_centroid_rdists(block, cache_key, labels, means), uniform_weights
    )


def _sum_distances_by_cluster(
    block: RowBlock, cache_key: int, labels: Labels, means: Array
) -> np.ndarray:
    lengths = block.backend.xp.sqrt(_compute_centroid_rdists(block, cache_key, labels, means))
    return block.backend.primitives.sum_by_label(
        lengths, labels.get_block_codes(block), labels.n_clusters
    )
