"""Datasets with a map-reduce interface over row blocks: in memory, streamed, or on Dask workers.

A task is a module-level function of a shard or a block. It may run in another process, so its
arguments and result must be picklable, and it calls `to_device` on the arrays that it uses. Its
result must not depend on state cached by an earlier task.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..backend import Backend
from ..backend.matrix import Array
from ..backend.metric import COSINE, Metric
from ..backend.points import Points, cached_property
from ..backend.protocols.primitives import PARTIAL_SUM_CHUNK
from ..backend.statistics import MagnitudeRange, estimate_center_and_spread, get_sampling_step
from .labels import Labels, read_labels
from .shards import GlobalStatistics, Partition, RowBlock, Shard
from .streaming import RowSubset, StreamingPlan
from .weights import Weights

T = TypeVar("T")


class Dataset(ABC):
    """Rows in blocks. `row_values` holds the user's weights or labels, one per row."""

    resident_points: Points | None = None  # all rows, if they are on this device
    is_local = True  # whether per-row arrays fit in this process

    def __init__(
        self, backend: Backend, metric: Metric, n_samples: int, n_features: int, row_values: Any
    ) -> None:
        self.backend = backend
        self.metric = metric
        self.n_samples = n_samples
        self.n_features = n_features
        self.row_values = row_values
        self._global_statistics: GlobalStatistics | None = None

    @abstractmethod
    def map_shards(self, task: Callable[..., T], *args: Any) -> list[T]:
        """Return `task(shard, *args)` for each shard."""

    def map_reduce(self, task: Callable[..., T], merge: Callable[[list[T]], T], *args: Any) -> T:
        """Reduce the results of `map_shards` with `merge`, which may be applied in any grouping."""
        return self.map_shards(task, *args)[0]

    def map_blocks(self, task: Callable[..., T], *args: Any, reads_rows: bool = True) -> list[T]:
        """Return `task(block, *args)` for each block, in row order."""
        return sort_by_offset(self.map_shards(_map_shard_blocks, task, args, reads_rows))

    @cached_property
    def reference_points(self) -> Points:
        """A sample with the dataset's scale and packing. Raises for NaN or infinity."""
        block_statistics = self.map_blocks(_compute_block_statistics)
        max_abs = max(block.magnitude_range.max_abs for block in block_statistics)
        min_abs = min(block.magnitude_range.min_abs for block in block_statistics)
        self.has_zero_rows = any(block.has_zero_rows for block in block_statistics)
        sample = self.gather_rows_to_host(
            np.arange(0, self.n_samples, get_sampling_step(self.n_samples, self.n_features))
        )
        points = Points(self.backend, self.backend.to_device(sample), self.metric)
        self._global_statistics = GlobalStatistics(
            MagnitudeRange(max_abs, min_abs),
            min(block.min_inverse_norm for block in block_statistics),
            estimate_center_and_spread(self.backend, points.matrix, self.metric),
        )
        points.set_statistics(*self._global_statistics[:3])
        return points

    def check_finite(self) -> None:
        """Raise `ValueError` if the rows contain NaN or infinity."""
        _ = self.reference_points

    def get_global_statistics(self) -> GlobalStatistics | None:
        """Return the argument of `Shard.set_statistics`, or `None` before the first scan."""
        if self._global_statistics is None:
            return None
        return self._global_statistics._replace(
            max_operand_magnitude=self.reference_points.max_operand_magnitude
        )

    def gather_rows_to_host(self, rows: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Return the rows with the ascending indices `rows` as a host array."""
        return np.concatenate(
            sort_by_offset(self.map_shards(Shard.gather_rows_to_host, rows, columns))
        )

    def take_rows(self, rows: Array) -> Points:
        """Return the rows with the indices `rows` on the device."""
        backend = self.backend
        reference = self.reference_points
        n_bytes = len(rows) * self.n_features * reference.matrix.dtype.itemsize
        backend.check_available_memory(2 * n_bytes, f"A sample of {len(rows):,} rows")
        unique_rows, inverse = np.unique(backend.to_host(rows), return_inverse=True)
        return reference.wrap_subset(
            backend.to_device(self.gather_rows_to_host(unique_rows)[inverse])
        )

    def concatenate_results(self, parts: Sequence[Array]) -> Array:
        """Concatenate per-row block results: on the device if resident, else on the host."""
        return parts[0] if self.resident_points else np.concatenate(parts)

    def limit_block_elements(self, n_requested: int) -> int:
        """Clip `n_requested` to the number of temporary elements that the memory budget allows."""
        return n_requested

    def get_device_names(self) -> str:
        """Return the comma-separated names of the devices that run the tasks."""
        return self.backend.name

    def load_weights(self) -> Weights:
        return Weights.from_input(self.row_values, self.backend, self.n_samples)

    def get_uniform_weights(self) -> Weights:
        return Weights(self.backend, self.n_samples, None)

    def get_center_weights(self, weights: Weights) -> Weights:
        """Return the weights for center updates: see `Weights.exclude_zero_rows`."""
        if self.reference_points.metric.code != COSINE or not self.has_zero_rows:
            return weights
        return weights.apply_mask(np.concatenate(self.map_blocks(get_nonzero_row_mask)))

    def load_labels(self) -> Labels:
        return read_labels(self.row_values, self.backend)


class InMemoryDataset(Dataset):
    resident_points: Points

    def __init__(self, X: Points, row_values: Any = None) -> None:
        super().__init__(X.backend, X.metric, X.n_samples, X.n_features, row_values)
        self.resident_points = X
        self._shard = Shard.from_points(X)

    def map_shards(self, task: Callable[..., T], *args: Any) -> list[T]:
        return [task(self._shard, *args)]

    def map_blocks(self, task: Callable[..., T], *args: Any, reads_rows: bool = True) -> list[T]:
        return [task(self._shard.blocks[0], *args)]

    @cached_property
    def reference_points(self) -> Points:
        self.resident_points.check_finite()
        return self.resident_points

    def take_rows(self, rows: Array) -> Points:
        return self.resident_points.take_rows(rows)

    def get_center_weights(self, weights: Weights) -> Weights:
        return weights.exclude_zero_rows(self.resident_points)


class StreamingDataset(Dataset):
    def __init__(
        self,
        source: Any,
        backend: Backend,
        metric: Metric,
        plan: StreamingPlan,
        row_values: Any = None,
    ) -> None:
        super().__init__(backend, metric, source.shape[0], source.shape[1], row_values)
        self.source = source
        self.plan = plan
        self._shard = Shard.from_partitions([Partition(0, source)], backend, metric, plan)

    def map_shards(self, task: Callable[..., T], *args: Any) -> list[T]:
        if statistics := self.get_global_statistics():
            self._shard.set_statistics(statistics)
        return [task(self._shard, *args)]

    def limit_block_elements(self, n_requested: int) -> int:
        return min(n_requested, self.plan.budget // 64)

    def select_rows(self, rows: Array) -> StreamingDataset:
        """Return the subset with the ascending indices `rows`. Other rows are not validated."""
        source = RowSubset(self.source, self.backend.to_host(rows), self.plan)
        return StreamingDataset(source, self.backend, self.metric, self.plan)


def as_dataset(X: Points | Dataset) -> Dataset:
    return X if isinstance(X, Dataset) else InMemoryDataset(X)


def sort_by_offset(shards: Iterable[Iterable[tuple[int, T]]]) -> list[T]:
    """Flatten the `(offset, result)` pairs of all shards into results sorted by offset."""
    sorted_pairs = sorted((pair for shard in shards for pair in shard), key=lambda pair: pair[0])
    return [result for _, result in sorted_pairs]


def _map_shard_blocks(
    shard: Shard, task: Callable[..., T], args: tuple[Any, ...], reads_rows: bool
) -> list[tuple[int, T]]:
    blocks = shard.iter_blocks() if reads_rows else shard.blocks
    return [(block.start, task(block, *args)) for block in blocks]


class _BlockStatistics(NamedTuple):
    magnitude_range: MagnitudeRange
    min_inverse_norm: float = math.inf
    has_zero_rows: bool = False


def _compute_block_statistics(block: RowBlock) -> _BlockStatistics:
    X = block.X
    if X.metric.code != COSINE:
        return _BlockStatistics(X.magnitude_range)
    return _BlockStatistics(
        X.magnitude_range, X.min_inverse_norm, float(X.inverse_norms.min()) == 0
    )


def to_result_array(block: RowBlock, values: Array) -> Array:
    """Convert a block's per-row `values` for `Dataset.concatenate_results`."""
    return values if block.is_resident else block.backend.to_host(values)


def get_nonzero_row_mask(block: RowBlock) -> np.ndarray:
    return block.backend.to_host(block.X.inverse_norms > 0)


class PartialSum(NamedTuple):
    """A block's part of a weighted sum whose rounding does not depend on the block boundaries."""

    chunk_sums: np.ndarray  # `compute_partial_sums` of the complete chunks in the block
    boundary_terms: np.ndarray  # the terms before and after those chunks

    @classmethod
    def from_block(cls, block: RowBlock, values: Array, weights: Weights) -> PartialSum:
        """`weights` must be the block's weights, not the dataset's."""
        backend = block.backend
        factors = weights.device
        if block.is_resident:
            return cls(
                backend.to_host(backend.primitives.compute_partial_sums(values, factors)),
                np.empty(0),
            )
        start = min(block.n_samples, -block.start % PARTIAL_SUM_CHUNK)
        stop = block.n_samples - (block.n_samples - start) % PARTIAL_SUM_CHUNK
        boundary_terms = backend.to_host(backend.xp.concatenate([values[:start], values[stop:]]))
        if weights.host is not None and factors is not None:
            boundary_terms *= np.concatenate([weights.host[:start], weights.host[stop:]])
            factors = factors[start:stop]
        if start == stop:
            return cls(boundary_terms[:0], boundary_terms)
        return cls(
            backend.to_host(backend.primitives.compute_partial_sums(values[start:stop], factors)),
            boundary_terms,
        )


def reduce_partial_sums(backend: Backend, partial_sums: Sequence[PartialSum]) -> float:
    totals = [partial_sum.chunk_sums for partial_sum in partial_sums]
    boundary_terms = [part.boundary_terms for part in partial_sums if len(part.boundary_terms)]
    if boundary_terms:
        # Concatenated, the boundary terms form complete chunks.
        values = backend.to_device(np.concatenate(boundary_terms))
        totals.append(backend.to_host(backend.primitives.compute_partial_sums(values, None)))
    return math.fsum(np.concatenate(totals).tolist())
