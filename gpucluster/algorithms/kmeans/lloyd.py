"""Lloyd's iteration: assign rows to their nearest center, move the centers, repeat."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np

from ...backend.matrix import Array, scale_rows
from ...backend.metric import COSINE, EUCLIDEAN, Metric
from ...backend.points import Points
from ...backend.progress import ProgressCallback
from ...backend.protocols.kmeans import LloydState, LloydSteps, SupportsLloydSteps
from ...data.dataset import (
    Dataset,
    InMemoryDataset,
    PartialSum,
    reduce_partial_sums,
    sort_by_offset,
    to_result_array,
)
from ...data.labels import Labels
from ...data.shards import RowBlock, Shard, make_cache_key
from ...data.weights import Weights
from .centers import (
    CLUSTER_WEIGHT,
    SQUARED_SHIFT,
    FixedLabeling,
    MeanUpdate,
    MedianUpdate,
    get_running_sums,
    make_center_update,
    normalize_centers,
)
from .empty_clusters import find_nonempty_clusters, relocate_empty_clusters
from .labeling import AssignmentState, NearestLabeling

_MAX_QUEUED_WORK = 2e12  # max n_samples * n_clusters * n_features queued between synchronizations


class KMeansResult(NamedTuple):
    centers: Array
    labels: Array | None  # from `Dataset.concatenate_results`; `None` if they stay on workers
    inertia: Fraction
    n_iter: int
    nonempty_count: int  # the number of clusters with at least one row


def compute_labels_and_inertia(
    data: Dataset, weights: Weights, centers: Array
) -> tuple[Array | None, Fraction]:
    """`centers` must have passed `validate_operand`."""
    labels, partial_sums = zip(
        *data.map_blocks(_label_block, centers, weights, data.is_local), strict=True
    )
    inertia = weights.to_inertia(
        data.reference_points, reduce_partial_sums(data.backend, partial_sums)
    )
    return data.concatenate_results(labels) if data.is_local else None, inertia


def _label_block(
    block: RowBlock, centers: Array, weights: Weights, return_labels: bool
) -> tuple[Array, PartialSum]:
    targets = block.X.wrap_operand(block.backend.to_device(centers))
    labels = block.backend.distance.compute_argmin(block.X, targets)
    return _compute_block_result(block, targets, labels, weights, return_labels)


def _compute_block_result(
    block: RowBlock, centers: Points, labels: Array, weights: Weights, return_labels: bool
) -> tuple[Array, PartialSum]:
    rdists = block.backend.distance.compute_assigned_rdists(block.X, centers, labels)
    partial_sums = PartialSum.from_block(block, rdists, weights.get_block_weights(block))
    return to_result_array(block, labels) if return_labels else None, partial_sums


def compute_shift_tolerance(data: Dataset, tol: float) -> float:
    """Return `tol` times the mean feature variance, in the unit of the squared center shifts."""
    if not tol:
        return 0.0
    X = data.reference_points
    return float(tol) * X.get_cached(_compute_mean_variance, X.scale, data=data)


def _compute_mean_variance(X: Points, scale: float, data: Dataset) -> float:
    """`X` is `data.reference_points`; the result is in the unit of its current `scale`."""
    backend = data.backend
    xp = backend.xp
    if not X.is_sparse:
        sums, squares = map(sum, zip(*data.map_blocks(_compute_block_moments), strict=True))
        total_variance = squares / data.n_samples - float(np.square(sums / data.n_samples).sum())
        return max(0.0, total_variance) / X.n_features
    # The mean is the center of a single cluster. Its cost must be Euclidean under any metric.
    matrix = scale_rows(xp, X.matrix, X.inverse_norms) if X.metric.code == COSINE else X.matrix
    euclidean_points = Points(backend, matrix, Metric(EUCLIDEAN))
    uniform_weights = Weights(backend, X.n_samples, None)
    single_cluster = Labels(backend, xp.zeros(X.n_samples, np.int32), np.zeros(1), np.zeros(1))
    mean, _ = MeanUpdate(InMemoryDataset(euclidean_points), uniform_weights, 1)(
        FixedLabeling(single_cluster), xp.zeros((1, X.n_features), euclidean_points.dtype)
    )
    total = uniform_weights.compute_weighted_sum(
        backend.distance.compute_assigned_rdists(
            euclidean_points, euclidean_points.wrap_operand(mean), single_cluster.codes
        )
    )
    scale_ratio = X.scale / euclidean_points.scale
    return total / (X.n_samples * X.n_features) * scale_ratio * scale_ratio


def _compute_block_moments(block: RowBlock) -> tuple[np.ndarray, float]:
    return block.backend.kmeans.compute_moments(
        block.X, block.X.center_and_spread[0] * block.X.scale
    )


def run_lloyd(
    data: Dataset,
    weights: tuple[Weights, Weights],
    centers: Array,
    max_steps: int,
    tolerance: float,
    on_progress: ProgressCallback,
) -> KMeansResult:
    """Iterate until the sum of the squared center shifts is at most `tolerance`.

    `weights` is the pair of the weights for the inertia and the weights for the center updates.

    A GPU runs several steps before the host reads `iteration_stats`. This loop examines the last.
    """
    backend = data.backend
    n_clusters = len(centers)
    cache_key = make_cache_key()
    inertia_weights, center_weights = weights
    update = make_center_update(data, center_weights, n_clusters)
    run_steps = _run_fused_steps if _can_fuse_steps(data, update) else _run_queued_steps
    n_iter = 0
    shift = np.inf
    has_relocated = False
    while n_iter < max_steps and shift > tolerance:
        step_limit = 1 if has_relocated else max_steps - n_iter
        run = run_steps(
            data, update, NearestLabeling(cache_key, centers), step_limit, tolerance, on_progress
        )
        step_count, centers, new_centers, iteration_stats = run
        if has_relocated := _has_empty_cluster(iteration_stats):
            empty_clusters = np.flatnonzero(iteration_stats[CLUSTER_WEIGHT] == 0)
            labeling = relocate_empty_clusters(
                data, center_weights, NearestLabeling(cache_key, centers), empty_clusters
            )
            if labeling is None:  # a rounded mean would only lose its rows to an unused center
                new_centers = centers
                iteration_stats = np.zeros_like(iteration_stats)
            else:
                new_centers, iteration_stats = update(labeling, centers, is_incremental=False)
                iteration_stats = backend.to_host(iteration_stats)
        centers = new_centers
        n_iter += step_count
        shift = np.add.reduce(iteration_stats[SQUARED_SHIFT])
    centers = normalize_centers(data.reference_points, centers)
    labeling = NearestLabeling(cache_key, centers)
    block_results = sort_by_offset(
        data.map_shards(_finalize_shard, labeling, inertia_weights, data.is_local)
    )
    labels, partial_sums, is_nonempty = zip(*block_results, strict=True)
    return KMeansResult(
        centers,
        data.concatenate_results(labels) if data.is_local else None,
        inertia_weights.to_inertia(
            data.reference_points, reduce_partial_sums(backend, partial_sums)
        ),
        n_iter,
        int(np.logical_or.reduce(is_nonempty).sum()),
    )


def _has_empty_cluster(iteration_stats: np.ndarray) -> bool:
    return bool(np.count_nonzero(iteration_stats[CLUSTER_WEIGHT]) < iteration_stats.shape[1])


def _can_fuse_steps(data: Dataset, update: MeanUpdate | MedianUpdate) -> bool:
    is_dense = data.resident_points is not None and not data.resident_points.is_sparse
    return (
        is_dense
        and isinstance(update, MeanUpdate)
        and hasattr(data.backend.kmeans, "run_lloyd_steps")
    )


def _run_fused_steps(
    data: Dataset,
    update: Any,
    initial_labeling: NearestLabeling,
    max_steps: int,
    tolerance: float,
    on_progress: ProgressCallback,
) -> LloydSteps:
    """Run all steps in one primitive call, on the shard state that single steps also use."""

    def run_on_shard(shard: Shard) -> LloydSteps:
        X = shard.reference_points
        primitives = cast(SupportsLloydSteps, shard.backend.kmeans)
        assignment = shard.get_or_compute(
            "bounds", initial_labeling.cache_key, lambda: AssignmentState(shard)
        )
        sums, previous_labels = get_running_sums(shard, *update.task_args)
        weights = update.task_args[2].device
        state = LloydState(
            assignment.centers,
            assignment.bounds[0],
            weights,
            previous_labels[0],
            sums,
            update.iteration_stats,
        )
        run = primitives.run_lloyd_steps(
            X, initial_labeling.centers, state, max_steps, tolerance, on_progress
        )
        assignment.centers = X.wrap_operand(run.centers_before)
        return run

    return data.map_shards(run_on_shard)[0]


def _run_queued_steps(
    data: Dataset,
    update: Any,
    initial_labeling: NearestLabeling,
    max_steps: int,
    tolerance: float,
    on_progress: ProgressCallback,
) -> LloydSteps:
    """Queue several steps, and discard those after a stop condition.

    This is valid because the labels and sums are exact for any sequence of centers.
    """
    backend = data.backend
    centers = [initial_labeling.centers]
    queued_stats = []
    queue_depth = min(backend.queue_depth if data.resident_points else 1, max_steps)
    work_per_step = data.n_samples * len(initial_labeling.centers) * data.n_features
    queue_depth = max(1, min(queue_depth, int(_MAX_QUEUED_WORK / work_per_step)))
    for _ in range(queue_depth):
        new_centers, iteration_stats = update(
            NearestLabeling(initial_labeling.cache_key, centers[-1]), centers[-1]
        )
        centers.append(new_centers)
        queued_stats.append(iteration_stats)
    host_stats = backend.to_host(
        backend.xp.stack(queued_stats) if queue_depth > 1 else queued_stats[0][None]
    )
    for step_count, iteration_stats in enumerate(host_stats, 1):
        shift = np.add.reduce(iteration_stats[SQUARED_SHIFT])
        if step_count == queue_depth or _has_empty_cluster(iteration_stats) or shift <= tolerance:
            break
    on_progress(step_count)
    return LloydSteps(step_count, centers[step_count - 1], centers[step_count], iteration_stats)


def _finalize_shard(
    shard: Shard, labeling: NearestLabeling, weights: Weights, return_labels: bool
) -> list[tuple[int, tuple[Array, PartialSum, np.ndarray]]]:
    shard.evict_entry("sums")  # frees their memory before the rdists are allocated
    centers = shard.reference_points.wrap_operand(shard.backend.to_device(labeling.centers))
    block_results = []
    block_labels: Iterable[tuple[RowBlock, Array]] = labeling.iter_block_labels(shard)
    if not shard.plan:
        block_labels = list(block_labels)
        shard.evict_entry("bounds")
    for block, labels in block_labels:
        is_nonempty = find_nonempty_clusters(shard.backend, labels, centers.n_samples)
        result = _compute_block_result(block, centers, labels, weights, return_labels)
        block_results.append((block.start, (*result, is_nonempty)))
    shard.evict_entry("bounds")
    return block_results
