"""Greedy k-means++ (Arthur and Vassilvitskii, 2007), on all rows or on a weighted sample."""

import math
from typing import NamedTuple

import numpy as np

from ...backend.matrix import Array, Matrix
from ...backend.points import Points
from ...backend.progress import ProgressCallback, ignore_progress
from ...backend.protocols.kmeans import N_EXPONENTS, KMeansPlusPlusState, SamplingRates
from ...data.dataset import Dataset
from ...data.shards import RowBlock, make_cache_key
from ...data.weights import Weights

MAX_ROWS_FOR_EXACT_SEEDING = 50_000
"""Up to this row count, seeds are drawn one at a time from all rows, as in scikit-learn."""

_COST_FRACTION = 0.4  # of a sample is drawn in proportion to cost
_WEIGHT_FRACTION = 0.5  # in proportion to weight
_CLUSTER_FRACTION = 0.1  # in equal numbers from each provisional cluster
_MAX_COST_RATIO = 4  # provisional cost over final cost, above which the sample is redrawn
_MAX_SAMPLES = 8
_MIN_PILOT_SEEDS = 16
_MAX_CLUSTER_BINS = 2**13  # `compute_cost_histogram` keeps the bins in GPU shared memory
_PAIRS_PER_CALL = 2e9  # times features; bounds the latency of interrupts and progress updates
_MAX_SEEDS_PER_PASS = 32


class _Coreset(NamedTuple):
    """Rows whose weights estimate the cost of any clustering without bias."""

    rows: Array
    weights: Weights
    rows_per_cost: float  # expected draws from a group, per unit of its cost under `weights`
    cost_rate: float  # the same in the unit of the dataset's weights


def get_default_trial_count(n_clusters: int) -> int:
    return 2 + int(math.log(n_clusters))


def get_coreset_size(n_clusters: int) -> int:
    return min(4096 + 96 * n_clusters, 65_536 + 3 * n_clusters)


def select_kmeans_plusplus_indices(
    data: Dataset,
    weights: Weights,
    n_clusters: int,
    random_state: np.random.RandomState,
    on_progress: ProgressCallback,
    n_local_trials: int | None = None,
) -> Array:
    """Return the row indices of `n_clusters` seeds."""
    n_clusters = int(n_clusters)
    n_local_trials = int(n_local_trials or get_default_trial_count(n_clusters))
    if data.n_samples > max(MAX_ROWS_FOR_EXACT_SEEDING, get_coreset_size(n_clusters)):
        return _select_seeds_from_samples(
            data, weights, n_clusters, n_local_trials, random_state, on_progress
        )
    X = data.resident_points
    if X is None:  # every row is a candidate
        X = data.take_rows(data.backend.xp.arange(data.n_samples))
        weights = weights.take_rows(np.arange(data.n_samples))
    batched = X.n_samples > MAX_ROWS_FOR_EXACT_SEEDING
    seeds = _run_greedy_kmeans_plusplus(
        X, weights, n_clusters, n_local_trials, random_state, on_progress, batched=batched
    )
    return seeds.rows


def select_random_indices(
    weights: Weights, n_clusters: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Equivalent to `random_state.choice(n_samples, n_clusters, replace=False, p=weights)`."""
    if weights.positive_count < n_clusters:
        raise ValueError(
            f"init='random' needs n_clusters={n_clusters} rows of positive weight, but there are "
            f"{weights.positive_count}."
        )
    rows = np.empty(0, np.int64)
    while len(rows) < n_clusters:
        drawn_indices = weights.find_quantile_rows(
            random_state.random_sample(n_clusters - len(rows)), np.sort(rows)
        )
        rows = np.append(
            rows, drawn_indices[np.sort(np.unique(drawn_indices, return_index=True)[1])]
        )
    return rows


def _run_greedy_kmeans_plusplus(
    X: Points,
    weights: Weights,
    n_clusters: int,
    n_local_trials: int,
    random_state: np.random.RandomState,
    on_progress: ProgressCallback,
    batched: bool,
) -> KMeansPlusPlusState:
    """With `batched`, one pass over `X` selects many seeds, from the same distribution."""
    backend = X.backend
    xp = backend.xp
    rows = xp.full(n_clusters, int(weights.sample_rows(random_state, 1)[0]), np.int64)
    costs = backend.distance.compute_assigned_rdists(
        X, X.take_rows(rows[:1]), xp.zeros(X.n_samples, np.int32)
    )
    dense_weights = xp.ones(X.n_samples) if weights.device is None else weights.device
    seeds = KMeansPlusPlusState(dense_weights, costs, rows, xp.ones(1, np.int64), n_local_trials)
    seed_count = 1
    on_progress(1)
    while seed_count < n_clusters:
        # A pool is drawn from stale costs. It wastes few candidates as long as it adds few seeds
        # relative to `seed_count`. Sparse rows are read through their index, so batching saves no
        # pass.
        seeds_per_pass = (
            min(seed_count // 8, _MAX_SEEDS_PER_PASS) if batched and not X.is_sparse else 0
        )
        pool_size = (
            max(n_local_trials, get_default_trial_count(n_clusters)) * seeds_per_pass
            if seeds_per_pass
            else n_local_trials
        )
        n_requested = n_clusters - seed_count
        if batched:
            n_requested = min(n_requested, max(16, seed_count))
        round_count = min(
            n_requested * n_local_trials / pool_size,
            _PAIRS_PER_CALL / (X.n_samples * pool_size * (X.values_per_row + 16)),
        )
        draws = np.zeros((math.ceil(round_count), 2, pool_size))
        draws[:, 0] = random_state.random_sample(draws[:, 0].shape)
        if pool_size > n_local_trials:
            draws[:, 1] = random_state.random_sample(draws[:, 1].shape)
        backend.kmeans.run_kmeans_plusplus_rounds(X, seeds, draws)
        previous_count = seed_count
        seed_count = int(seeds.count[0])
        on_progress(seed_count - previous_count)
    return seeds


def _select_seeds_from_samples(
    data: Dataset,
    weights: Weights,
    n_clusters: int,
    n_local_trials: int,
    random_state: np.random.RandomState,
    on_progress: ProgressCallback,
) -> Array:
    """Run greedy k-means++ on a sample that is drawn by the costs under provisional seeds.

    A group of rows needs a seed if it holds about `1 / n_clusters` of the final cost. The sample
    contains such a group only if the provisional cost is not much higher than the final cost.
    Otherwise the result becomes the provisional seeds of another sample.
    """
    sample_size = get_coreset_size(n_clusters)
    rows = _select_pilot_seeds(data, weights, n_clusters, random_state)
    previous_rate = -math.inf
    for sample_index in range(_MAX_SAMPLES):
        sample = _sample_coreset(data, weights, rows, sample_size, random_state)
        if sample.cost_rate <= 2 * previous_rate:  # no finer than the previous sample
            break
        previous_rate = sample.cost_rate
        sample_progress = ignore_progress if sample_index else on_progress
        X = data.take_rows(sample.rows)
        seeds = _run_greedy_kmeans_plusplus(
            X,
            sample.weights,
            n_clusters,
            n_local_trials,
            random_state,
            sample_progress,
            batched=True,
        )
        rows = sample.rows[seeds.rows]
        expected_draws = sample.weights.compute_weighted_sum(seeds.costs) * sample.rows_per_cost
        if not sample.cost_rate or _MAX_COST_RATIO * expected_draws >= _COST_FRACTION * sample_size:
            break
    return rows


def _select_pilot_seeds(
    data: Dataset, weights: Weights, n_clusters: int, random_state: np.random.RandomState
) -> Array:
    """Select about `n_clusters` provisional seeds from a small sample drawn by weight alone."""
    backend = data.backend
    row_count = max(32 * _MIN_PILOT_SEEDS, min(16 * n_clusters, get_coreset_size(n_clusters) // 2))
    seed_count = max(_MIN_PILOT_SEEDS, min(n_clusters, row_count // 8))
    rows = backend.to_device(weights.sample_rows(random_state, row_count))
    uniform = Weights(backend, row_count, None)
    seeds = _run_greedy_kmeans_plusplus(
        data.take_rows(rows), uniform, seed_count, 2, random_state, ignore_progress, batched=True
    )
    return rows[seeds.rows]


def _sample_coreset(
    data: Dataset,
    weights: Weights,
    seed_rows: Array,
    sample_size: int,
    random_state: np.random.RandomState,
) -> _Coreset:
    """Sample about `sample_size` rows, plus the provisional seeds `seed_rows`.

    A row's probability increases with its weight, its cost, and the inverse size of its provisional
    cluster, so a small distant group is sampled whether or not it contains a seed.
    """
    backend = data.backend
    cache_key = make_cache_key()
    seeds = data.take_rows(seed_rows).matrix
    histogram = np.add.reduce(data.map_blocks(_compute_block_histogram, cache_key, seeds, weights))
    cluster_sizes = np.maximum(histogram[N_EXPONENTS:], 1)
    cluster_rates = _CLUSTER_FRACTION * sample_size / len(cluster_sizes) / cluster_sizes
    rates = SamplingRates(
        _solve_cost_rate(histogram[:N_EXPONENTS], _COST_FRACTION * sample_size),
        _WEIGHT_FRACTION * sample_size / weights.total,
        np.append(cluster_rates, 1.0),  # the last label marks the seeds
        np.uint64(random_state.randint(2**63 - 1, dtype=np.int64)),
    )
    arguments = cache_key, seeds, np.unique(backend.to_host(seed_rows)), weights, rates
    # Only a Dask worker can have lost the costs that the histogram pass cached.
    parts = data.map_blocks(_sample_block, *arguments, reads_rows=not data.is_local)
    rows, drawn_weights = map(np.concatenate, zip(*parts, strict=True))
    exponent = math.frexp(drawn_weights.max())[1]
    sample_weights = Weights(backend, len(rows), np.ldexp(drawn_weights, -exponent))
    rows_per_cost = rates.cost_rate * 2.0**exponent
    return _Coreset(backend.to_device(rows), sample_weights, rows_per_cost, rates.cost_rate)


def _assign_to_pilot_seeds(
    block: RowBlock, cache_key: int, pilot_seeds: Matrix
) -> tuple[Array, Array]:
    """Return each row's rdist to its nearest provisional seed, and that seed's histogram bin."""

    def assign_rows() -> tuple[Array, Array]:
        X = block.X
        backend = block.backend
        seeds = X.wrap_subset(pilot_seeds if X.is_sparse else backend.to_device(pilot_seeds))
        labels = backend.distance.compute_argmin(X, seeds)
        costs = backend.distance.compute_assigned_rdists(X, seeds, labels)
        if seeds.n_samples > _MAX_CLUSTER_BINS:
            labels = labels & (_MAX_CLUSTER_BINS - 1)
        return costs, labels

    return block.get_or_compute("pilot", cache_key, assign_rows)


def _compute_block_histogram(
    block: RowBlock, cache_key: int, pilot_seeds: Matrix, weights: Weights
) -> np.ndarray:
    costs, labels = _assign_to_pilot_seeds(block, cache_key, pilot_seeds)
    bin_count = min(pilot_seeds.shape[0], _MAX_CLUSTER_BINS)
    return block.backend.kmeans.compute_cost_histogram(
        costs, weights.get_block_weights(block).device, labels, bin_count
    )


def _sample_block(
    block: RowBlock,
    cache_key: int,
    pilot_seeds: Matrix,
    pilot_rows: np.ndarray,
    weights: Weights,
    rates: SamplingRates,
) -> tuple[np.ndarray, np.ndarray]:
    backend = block.backend
    costs, labels = _assign_to_pilot_seeds(block, cache_key, pilot_seeds)
    block.evict_entry("pilot")
    if len(local_indices := block.to_local_indices(pilot_rows)):
        labels[backend.to_device(local_indices)] = len(rates.label_rates) - 1
    rates = rates.skip_rows(block.start)._replace(label_rates=backend.to_device(rates.label_rates))
    rows, drawn_weights = backend.kmeans.draw_importance_sample(
        costs, weights.get_block_weights(block).device, labels, rates
    )
    return backend.to_host(rows) + block.start, backend.to_host(drawn_weights)


def _solve_cost_rate(counts: np.ndarray, expected_count: float) -> float:
    """Return the rate at which `sum(min(1, cost * rate))` is about `expected_count`.

    `counts` is the histogram of the costs' exponent fields. Capping each probability at 1 keeps an
    extreme outlier from reducing the probabilities of the other rows.
    """
    exponents = np.flatnonzero(counts[1:]) + 1
    if not len(exponents):
        return 0.0
    costs = np.ldexp(1.44, exponents - 1023)
    counts = counts[exponents]
    capped_counts = counts.sum() - np.cumsum(counts)
    # Capping any set of the highest costs overestimates the sum, so the correct set gives the
    # maximum rate.
    with np.errstate(over="ignore"):
        return min(
            float(((expected_count - capped_counts) / np.cumsum(costs * counts)).max()), 2.0**1000
        )
