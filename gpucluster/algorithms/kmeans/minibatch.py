"""Mini-batch k-means (Sculley, 2010). It consumes random numbers in scikit-learn's order."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...backend.matrix import Array
from ...backend.metric import MANHATTAN
from ...backend.points import Points
from ...backend.progress import ProgressCallback
from ...backend.protocols.fixed_point import FixedPointSums, allocate_fixed_point_sums
from ...data.dataset import Dataset
from ...data.weights import Weights
from .centers import (
    CLUSTER_WEIGHT,
    SQUARED_SHIFT,
    compute_medians,
    compute_squared_shifts,
    make_centers_from_rows,
    normalize_centers,
)
from .empty_clusters import fill_empty_clusters, find_nonempty_clusters

MEDIAN_ROWS_PER_CLUSTER = 32
"""Sets the minimum batch size under Manhattan: averaging medians of tiny batches gives a mean."""


@dataclass
class MiniBatchState:
    """The state that persists between mini-batch steps."""

    centers: Array  # running means; under cosine they are not normalized
    counts: np.ndarray  # each center's accumulated weight, in the unit of `sample_weight`
    rows_since_reassignment: int = 0


class _BatchUpdate(NamedTuple):
    """The result of one batch on the device, before the host has read its statistics."""

    batch: Points
    centers: Array
    iteration_stats: Array  # the cluster weights, the squared shifts, then the partial costs


def run_minibatch_step(
    state: MiniBatchState,
    batch: Points,
    weights: Weights,
    sums: FixedPointSums | None,
    reassignment_ratio: float,
    random_state: np.random.RandomState,
) -> None:
    """Update the centers with one batch."""
    backend = batch.backend
    prior_weights = np.ldexp(state.counts, -weights.exponent) if weights.exponent else state.counts
    update = _compute_batch_update(
        state.centers, backend.to_device(prior_weights), batch, weights, sums
    )
    iteration_stats = backend.to_host(update.iteration_stats)
    _apply_update(state, update, iteration_stats, weights, reassignment_ratio, random_state)


def _compute_batch_update(
    centers: Array,
    prior_weights: Array,
    batch: Points,
    weights: Weights,
    sums: FixedPointSums | None,
) -> _BatchUpdate:
    """`prior_weights` are the accumulated weights. Uniform `weights` need no synchronization."""
    backend = batch.backend
    xp = backend.xp
    n_clusters = len(centers)
    targets = batch.wrap_operand(centers)
    labels = backend.distance.compute_argmin(batch, targets)
    partial_costs = backend.primitives.compute_partial_sums(
        backend.distance.compute_assigned_rdists(batch, targets, labels), weights.device
    )
    iteration_stats = xp.zeros(2 * n_clusters + len(partial_costs))
    iteration_stats[2 * n_clusters :] = partial_costs
    cluster_stats = iteration_stats[: 2 * n_clusters].reshape(2, n_clusters)
    if sums is not None:
        backend.kmeans.update_cluster_sums(
            batch, weights.device, labels, xp.full(batch.n_samples, -1, np.int32), sums
        )
        means = backend.kmeans.compute_cluster_means(
            batch, sums, centers, cluster_stats, prior_weights
        )
        return _BatchUpdate(batch, means, iteration_stats)
    medians, cluster_weights = compute_medians(batch, weights, labels, centers)
    if weights.host is not None:  # `compute_medians` returns fixed-point weights
        cluster_weights = backend.to_device(
            np.bincount(backend.to_host(labels), weights.host, n_clusters)
        )
    total_weights = xp.where(cluster_weights > 0, cluster_weights + prior_weights, 1.0)
    learning_rates = (cluster_weights / total_weights)[:, None]
    new_centers = (centers * (1 - learning_rates) + medians * learning_rates).astype(centers.dtype)
    cluster_stats[CLUSTER_WEIGHT] = cluster_weights
    cluster_stats[SQUARED_SHIFT] = compute_squared_shifts(batch, centers, new_centers)
    return _BatchUpdate(batch, new_centers, iteration_stats)


def _apply_update(
    state: MiniBatchState,
    update: _BatchUpdate,
    iteration_stats: np.ndarray,
    weights: Weights,
    reassignment_ratio: float,
    random_state: np.random.RandomState,
) -> tuple[float, float, bool]:
    """Return the cost before the update, the squared shift, and whether a center was reassigned."""
    batch = update.batch
    old_centers = state.centers
    n_clusters = len(state.counts)
    cluster_stats = iteration_stats[: 2 * n_clusters].reshape(2, n_clusters)
    cluster_weights = cluster_stats[CLUSTER_WEIGHT]
    shift = np.add.reduce(cluster_stats[SQUARED_SHIFT])
    state.rows_since_reassignment += batch.n_samples
    may_reassign = state.rows_since_reassignment >= 10 * n_clusters or not state.counts.all()
    state.centers = update.centers
    if weights.exponent:
        cluster_weights = np.ldexp(cluster_weights, weights.exponent)
    state.counts = state.counts + cluster_weights
    has_reassigned = False
    if may_reassign:
        state.rows_since_reassignment = 0
        has_reassigned = _reassign_low_count_centers(
            state, batch, weights, reassignment_ratio, random_state
        )
        if has_reassigned:
            shift = float(compute_squared_shifts(batch, old_centers, state.centers).sum())
    return math.fsum(iteration_stats[2 * n_clusters :].tolist()), shift, has_reassigned


def resolve_batch_size(X: Dataset, n_clusters: int, requested_size: int) -> int:
    min_size = MEDIAN_ROWS_PER_CLUSTER * n_clusters if X.metric.code == MANHATTAN else 1
    return min(X.n_samples, max(int(requested_size), int(min_size)))


def allocate_batch_sums(
    X: Points, n_clusters: int, batch_size: int, weights: Weights
) -> FixedPointSums | None:
    """Return the accumulator for `run_minibatch_step`, or `None` for medians."""
    if X.metric.code == MANHATTAN:
        return None
    return allocate_fixed_point_sums(X, n_clusters, batch_size, weights.min_weight)


def _reassign_low_count_centers(
    state: MiniBatchState,
    batch: Points,
    weights: Weights,
    reassignment_ratio: float,
    random_state: np.random.RandomState,
) -> bool:
    """Move the centers with the lowest counts to random rows, at most half a batch of them."""
    counts = state.counts
    is_low_count = counts < min(float(reassignment_ratio), 1.0) * np.maximum.reduce(counts)
    if not is_low_count.any():
        return False
    rows = np.arange(batch.n_samples) if weights.host is None else np.flatnonzero(weights.host)
    if np.count_nonzero(is_low_count) > len(rows) // 2:
        is_low_count[np.argsort(counts, kind="stable")[len(rows) // 2 :]] = False
    clusters = np.flatnonzero(is_low_count)
    to_device = batch.backend.to_device
    if len(clusters):
        rows = rows[random_state.permutation(len(rows))[: len(clusters)]]
        new_centers = make_centers_from_rows(batch, to_device(rows))
        state.centers[to_device(clusters)] = new_centers.astype(state.centers.dtype, copy=False)
        counts[clusters] = counts[~is_low_count].min()  # prevents immediate reassignment
    return bool(len(clusters))


@dataclass(frozen=True)
class MiniBatchSchedule:
    batch_size: int
    max_steps: int
    tolerance: float
    max_no_improvement: int | None
    reassignment_ratio: float


def _iter_steps(
    state: MiniBatchState,
    X: Dataset,
    weights: Weights,
    schedule: MiniBatchSchedule,
    random_state: np.random.RandomState,
) -> Iterator[tuple[float, float]]:
    """Yield each step's cost and squared shift, after updating `state` and `random_state`.

    A GPU runs several steps speculatively, assuming that none reassigns a center. The steps after a
    reassignment are discarded, so the result equals that of single steps.
    """
    backend = X.backend
    batch_size = schedule.batch_size
    n_clusters = len(state.counts)
    uniform_weights = Weights(backend, batch_size, None)
    sums = allocate_batch_sums(X.reference_points, n_clusters, batch_size, uniform_weights)
    max_depth = backend.queue_depth if X.resident_points else 1
    depth = 1  # reassignments are most likely in the first steps
    remaining = schedule.max_steps
    while remaining:
        depth = min(depth, remaining)
        lookahead = random_state if depth == 1 else copy.deepcopy(random_state)
        rows = backend.to_device(weights.sample_rows(lookahead, depth * batch_size))
        centers = state.centers
        prior_weights = backend.to_device(state.counts)
        updates: list[_BatchUpdate] = []
        for start in range(0, depth * batch_size, batch_size):
            if updates:
                centers = updates[-1].centers
                prior_weights = prior_weights + updates[-1].iteration_stats[:n_clusters]
            batch = X.take_rows(rows[start : start + batch_size])
            updates.append(
                _compute_batch_update(centers, prior_weights, batch, uniform_weights, sums)
            )
        queued_stats = [update.iteration_stats for update in updates]
        host_stats = backend.to_host(
            backend.xp.stack(queued_stats) if depth > 1 else queued_stats[0][None]
        )
        for update, iteration_stats in zip(updates, host_stats, strict=True):
            if lookahead is not random_state:
                weights.sample_rows(random_state, batch_size)
            cost, shift, has_reassigned = _apply_update(
                state,
                update,
                iteration_stats,
                uniform_weights,
                schedule.reassignment_ratio,
                random_state,
            )
            remaining -= 1
            yield cost, shift
            if has_reassigned:
                break
        depth = 1 if has_reassigned else min(max_depth, 2 * depth)


def run_batches(
    state: MiniBatchState,
    X: Dataset,
    weights: Weights,
    schedule: MiniBatchSchedule,
    random_state: np.random.RandomState,
    on_progress: ProgressCallback,
) -> tuple[int, float]:
    """Run batches drawn by weight; return the step count and the smoothed cost per row."""
    batch_size = schedule.batch_size
    smoothing = min(1.0, 2 * batch_size / (X.n_samples + 1))
    smoothed_cost = 0.0
    min_cost = math.inf
    no_improvement_count = 0
    steps = _iter_steps(state, X, weights, schedule, random_state)
    for n_steps, (cost, shift) in enumerate(steps, 1):
        on_progress(1)
        # The first cost is that of the seeds, so the moving average restarts at the second.
        cost /= batch_size
        smoothed_cost = cost if n_steps <= 2 else smoothed_cost * (1 - smoothing) + cost * smoothing
        if n_steps == 1:
            continue
        if smoothed_cost < min_cost:
            min_cost = smoothed_cost
            no_improvement_count = 0
        else:
            no_improvement_count += 1
        has_converged = schedule.tolerance > 0 and shift <= schedule.tolerance
        limit = schedule.max_no_improvement
        if has_converged or (limit is not None and no_improvement_count >= limit):
            break
    return n_steps, smoothed_cost


def reassign_empty_clusters(
    state: MiniBatchState, data: Dataset, weights: Weights, labels: Array | None
) -> bool:
    """Move the centers of empty clusters to rows, and return whether any moved.

    Batches miss rare rows, and a reassignment can select another center's row. `labels` are the
    labels of all rows, or `None` if they are unknown.
    """
    backend = data.backend
    X = data.reference_points
    n_clusters = len(state.counts)
    centers = normalize_centers(X, state.centers)
    if labels is None:  # a sample usually shows that no pass over all rows is needed
        sample = data.take_rows(
            backend.xp.arange(0, data.n_samples, max(1, data.n_samples // (64 * n_clusters)))
        )
        labels = backend.distance.compute_argmin(sample, sample.wrap_operand(centers))
    if find_nonempty_clusters(backend, backend.to_device(labels), n_clusters).all():
        return False
    if not (replacements := fill_empty_clusters(data, weights, centers)):
        return False
    clusters, rows = map(np.array, zip(*replacements.items(), strict=True))
    state.centers = state.centers.copy()
    state.centers[backend.to_device(clusters)] = make_centers_from_rows(
        data, backend.to_device(rows)
    )
    state.counts[clusters] = state.counts[state.counts > 0].min()
    return True
