"""The rows of one process, in blocks that are resident on its device or reloaded in each pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..backend import Backend
from ..backend.interop import read_matrix
from ..backend.matrix import Array, CsrMatrix, take_rows
from ..backend.metric import Metric
from ..backend.points import Points
from ..backend.statistics import MagnitudeRange
from .streaming import RowRange, StreamingPlan, gather_rows, split_rows, stream_blocks

T = TypeVar("T")

make_cache_key = itertools.count().__next__
"""Return a unique integer that identifies one computation's state in a `StateCache`."""


class Partition(NamedTuple):
    start: int  # the index of its first row in the dataset
    source: Any
    row_values: Any = None  # a weight or a label for each row


class GlobalStatistics(NamedTuple):
    """Dataset-wide statistics, which give all blocks the same scale and packing."""

    magnitude_range: MagnitudeRange
    min_inverse_norm: float
    center_and_spread: tuple[np.ndarray, float]
    max_operand_magnitude: float = 0.0


class StateCache:
    """State that is reused between passes. Every entry can be recomputed after eviction."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[object, Any]] = {}

    def get_or_compute(self, name: str, cache_key: object, compute: Callable[[], T]) -> T:
        if name not in self._entries or self._entries[name][0] != cache_key:
            self.evict_entry(name)
            self._entries[name] = cache_key, compute()
        return self._entries[name][1]

    def evict_entry(self, name: str) -> None:
        self._entries.pop(name, None)


class RowBlock(StateCache):
    points: Points | None = None  # for a streamed block, set only during a pass that reads rows
    inverse_norms: Array | None = None  # cached between passes for a streamed block
    is_resident = False  # whether `points` is `Dataset.resident_points`

    def __init__(
        self, backend: Backend, start: int, n_samples: int, row_values: Any = None
    ) -> None:
        super().__init__()
        self.backend = backend
        self.start = start
        self.n_samples = n_samples
        self.row_values = row_values
        self.rows = slice(start, start + n_samples)

    @property
    def X(self) -> Points:
        if self.points is None:
            raise RuntimeError("X of a streamed RowBlock is available only in Shard.iter_blocks().")
        return self.points

    def locate_rows(self, rows: np.ndarray) -> slice:
        """Return the slice of the ascending indices `rows` that falls in this block."""
        return slice(*rows.searchsorted([self.start, self.start + self.n_samples]))

    def to_local_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the ascending indices `rows` that fall in this block, relative to `start`."""
        return rows[self.locate_rows(rows)] - self.start


class Shard(StateCache):
    """Blocks in ascending row order. They are contiguous unless other shards are interleaved."""

    def __init__(self, backend: Backend, metric: Metric, plan: StreamingPlan | None = None) -> None:
        super().__init__()
        self.backend = backend
        self.metric = metric
        self.plan = plan
        self.blocks: list[RowBlock] = []
        self._row_ranges: list[RowRange] = []
        self._reference_points: Points | None = None

    @property
    def reference_points(self) -> Points:
        """Rows with the scale and the packing of the whole dataset."""
        if self._reference_points is None:
            raise RuntimeError("reference_points is available only after Shard.set_statistics().")
        return self._reference_points

    @classmethod
    def from_points(cls, X: Points) -> Shard:
        shard = cls(X.backend, X.metric)
        shard.blocks.append(RowBlock(X.backend, 0, X.n_samples))
        shard._reference_points = X
        shard.blocks[0].points = X
        shard.blocks[0].is_resident = True
        return shard

    @classmethod
    def from_partitions(
        cls,
        partitions: Sequence[Partition],
        backend: Backend,
        metric: Metric,
        plan: StreamingPlan | None,
    ) -> Shard:
        """Stream the rows by `plan` or, if it is `None`, copy them to the device now."""
        shard = cls(backend, metric, plan)
        for start, source, row_values in partitions:
            row_ranges = (
                split_rows(source, plan) if plan else [RowRange(source, 0, source.shape[0])]
            )
            for row_range in row_ranges:
                block_values = (
                    None if row_values is None else row_values[row_range.start : row_range.stop]
                )
                block = RowBlock(
                    backend, start + row_range.start, row_range.stop - row_range.start, block_values
                )
                shard.blocks.append(block)
                shard._row_ranges.append(row_range)
                if not plan:
                    block.points = Points(
                        backend, read_matrix(source[: row_range.stop], backend), metric
                    )
                    if isinstance(block.X.matrix, CsrMatrix):
                        raise ValueError(
                            "X must be a Dask array with dense chunks; "
                            f"got a chunk of type {type(source).__name__}."
                        )
        return shard

    def set_statistics(self, statistics: GlobalStatistics) -> None:
        if self._reference_points is None:
            n_features = self._row_ranges[0].source.shape[1]
            dtype = self._dtype
            self._reference_points = Points(
                self.backend, self.backend.xp.empty((1, n_features), dtype), self.metric
            )
            self._reference_points.set_statistics(*statistics[:3])
        self.reference_points.extend_range(statistics.max_operand_magnitude)

    @property
    def _dtype(self) -> np.dtype:
        return self.plan.dtype if self.plan else self.blocks[0].X.matrix.dtype

    def iter_blocks(self) -> Iterator[RowBlock]:
        """Yield each block. A streamed block's rows are valid until the iterator advances."""
        if not self.plan:
            return map(self._apply_statistics, self.blocks)
        return self._stream_blocks(self.plan)

    def _stream_blocks(self, plan: StreamingPlan) -> Iterator[RowBlock]:
        with closing(stream_blocks(self._row_ranges, plan, self.backend)) as matrices:
            for block, matrix in zip(self.blocks, matrices, strict=True):
                block.points = Points(self.backend, matrix, self.metric)
                block.X.parent = self._reference_points
                if block.inverse_norms is None:
                    block.inverse_norms = block.X.inverse_norms
                block.X.inverse_norms = block.inverse_norms
                try:
                    yield self._apply_statistics(block)
                finally:
                    block.points = None

    def _apply_statistics(self, block: RowBlock) -> RowBlock:
        if self._reference_points is not None and self._reference_points is not block.X:
            block.X.inherit_statistics(self._reference_points)
        return block

    def gather_rows_to_host(
        self, rows: np.ndarray, columns: slice = slice(None)
    ) -> list[tuple[int, np.ndarray]]:
        """Gather this shard's part of the ascending `rows`, as `(offset in rows, values)` pairs."""
        runs = []
        backend = self.backend
        for block, row_range in zip(self.blocks, self._row_ranges, strict=True):
            positions = block.locate_rows(rows)
            if len(local_rows := rows[positions] - block.start):
                if self.plan:
                    values = gather_rows(
                        row_range.source, local_rows + row_range.start, self.plan, columns
                    )
                else:
                    values = take_rows(backend.xp, block.X.matrix, backend.to_device(local_rows))
                    values = backend.to_host(values)[:, columns]
                runs.append((positions.start, values))
        return runs
