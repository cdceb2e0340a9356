"""The worker side: conversion of chunks to a `Shard`, and execution of tasks on it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..backend.interop import is_on_gpu
from ..backend.metric import Metric
from ..data.shards import GlobalStatistics, Partition, Shard
from ..data.streaming import plan_stream
from ..dispatch import select_backend
from ..workloads import Workload
from .chunks import cast_chunk, check_chunk_shape, check_deterministic, compute_checksum

T = TypeVar("T")

# From this fraction of a worker's memory limit on, Dask by default spills data to disk.
_SPILL_FRACTION = 0.6
_MIN_BUDGET_FRACTION = 1 / 32  # of the worker's memory limit
_OVERHEAD_BYTES_PER_ROW = 24  # a row's label and bounds, in addition to the budget


class WorkerSettings(NamedTuple):
    metric: Metric
    device: str | None
    workload: Workload  # without `inputs`, which each worker fills in
    budget: int | None
    thread_count: int = 1  # the number of threads that share `budget`
    host_limit: int | None = None  # the bytes available for copies under the worker's memory limit


class WorkerPartition:
    """The chunks of one worker thread. Their shard is built once, and again after a transfer."""

    def __init__(
        self, partitions: Sequence[Partition], settings: WorkerSettings, checksum: int = 0
    ) -> None:
        self.partitions = partitions
        self.settings = settings
        self.checksum = checksum
        self._shard: Shard | None = None

    def run_task(
        self, statistics: GlobalStatistics | None, task: Callable[..., T], args: tuple[Any, ...]
    ) -> T:
        metric, device, workload, budget, n_threads, host_limit = self.settings
        sources = [partition.source for partition in self.partitions]
        backend = select_backend(device, workload._replace(inputs=tuple(sources[:1])))
        with backend.activate_device():
            if self._shard is None:
                plan = plan_stream(sources, backend, 0, budget, host_limit, n_threads)
                self._shard = Shard.from_partitions(self.partitions, backend, metric, plan)
            if statistics:
                self._shard.set_statistics(statistics)
            return copy_to_host(task(self._shard, *args))

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPartition, (self.partitions, self.settings, self.checksum)

    def __sizeof__(self) -> int:
        """Dask's transfer cost estimate. Counts only the packed copy; Dask tracks the chunks."""
        return sum(getattr(partition.source, "nbytes", 0) for partition in self.partitions) // 2

    def __del__(self) -> None:
        if self._shard and not sys.is_finalizing():
            backend = self._shard.backend
            self._shard = None
            with backend.activate_device():
                backend.release_cached_memory()


class ChunkMetadata(NamedTuple):
    """The declared shapes and dtype of the chunks of one `WorkerPartition`."""

    row_ranges: list[range]
    n_features: int
    dtype: np.dtype
    worker_row_count: int  # in all partitions of the worker


def build_worker_partition(
    settings: WorkerSettings, metadata: ChunkMetadata, *chunks: Any
) -> WorkerPartition:
    """`chunks` holds the chunks of `X`, followed by those of `row_values` if there are any."""
    partitions = []
    n_chunks = len(metadata.row_ranges)
    for i, rows in enumerate(metadata.row_ranges):
        source = check_chunk_shape(
            cast_chunk(chunks[i], metadata.dtype), (len(rows), metadata.n_features)
        )
        row_values = (
            check_chunk_shape(chunks[n_chunks + i], (len(rows),)) if chunks[n_chunks:] else None
        )
        partitions.append(Partition(rows.start, source, row_values))
    settings = settings._replace(host_limit=_get_available_worker_memory(metadata.worker_row_count))
    return WorkerPartition(partitions, settings, compute_checksum(chunks))


def _get_available_worker_memory(n_rows: int) -> int | None:
    """Return the bytes left below the spill threshold. A spilled shard is rebuilt in every pass."""
    import psutil
    from distributed import get_worker

    if not (limit := get_worker().memory_manager.memory_limit):
        return None
    used_bytes = psutil.Process().memory_info().rss + n_rows * _OVERHEAD_BYTES_PER_ROW
    return int(max(_SPILL_FRACTION * limit - used_bytes, _MIN_BUDGET_FRACTION * limit))


class TaskCall:
    """A task and its arguments, hidden from Dask's search for collections and keys."""

    def __init__(
        self, statistics: GlobalStatistics | None, task: Callable[..., Any], args: Any
    ) -> None:
        self.arguments = statistics, task, copy_to_host(args)
        self.checksums: frozenset[int] | None = None  # of the partitions when they were first built

    def __call__(self, partition: WorkerPartition) -> Any:
        check_deterministic(self.checksums is None or partition.checksum in self.checksums)
        return partition.run_task(*self.arguments)


def get_checksum(partition: WorkerPartition) -> int:
    return partition.checksum


def copy_to_host(value: Any) -> Any:
    """Replace device arrays by NumPy arrays, recursively in tuples and lists."""
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(copy_to_host, value))
    return value.get() if is_on_gpu(value) else value
