"""Assignment of a Dask array's chunks to worker partitions, and task execution on them."""

import functools
import itertools
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import dask
import dask.array as da

from ..backend.interop import get_dask_meta, is_dask, is_on_gpu
from ..backend.memory import format_size, get_available_host_memory
from ..data.shards import Partition
from .chunks import (
    as_dask_array,
    as_row_values,
    cast_chunk,
    check_chunk_shape,
    check_deterministic,
    compute_checksum,
    resolve_chunk_sizes,
)
from .workers import (
    ChunkMetadata,
    TaskCall,
    WorkerPartition,
    WorkerSettings,
    build_worker_partition,
    get_checksum,
)

_MERGE_FAN_IN = 8
# Above this fraction of a worker's memory limit, Dask by default spills all data to disk.
_MAX_MEMORY_FRACTION = 0.7
_BATCHES_IN_BUDGET = 8
_config_lock = threading.Lock()


class Placement(Protocol):
    n_samples: int

    def run_call(
        self, call: TaskCall, merge: Callable[[list[Any]], Any] | None = None
    ) -> list[Any]:
        """Return each partition's result, or fewer results if `merge` has combined some."""


def place_chunks(
    X: da.Array, row_values: Any, row_values_name: str, settings: WorkerSettings
) -> Placement:
    distributed = sys.modules.get("distributed")
    try:
        client = distributed and distributed.get_client()
    except ValueError:  # there is no cluster
        client = None
    if client:
        return ClusterPlacement(client, X, row_values, row_values_name, settings)
    return LocalPlacement(X, row_values, row_values_name, settings)


def _get_row_ranges(X: da.Array) -> dict[int, range]:
    """Map the index of each nonempty chunk to its row range."""
    if not X.shape[0]:
        raise ValueError(f"X is empty: its shape is {X.shape}.")
    boundaries = itertools.pairwise([0, *itertools.accumulate(X.chunks[0])])
    return {i: range(start, stop) for i, (start, stop) in enumerate(boundaries) if start < stop}


class ClusterPlacement:
    """Each partition is the result of a Dask task on its chunks, so Dask rebuilds a lost one."""

    def __init__(
        self,
        client: Any,
        X: da.Array,
        row_values: Any,
        row_values_name: str,
        settings: WorkerSettings,
    ) -> None:
        self.client = client
        self.partitions: list[Any] = []
        _check_worker_memory(X, X.shape[0], list(self._get_workers().values()), "The cluster")
        with self._release_on_error() as futures:
            # Persist `X` and `row_values` together, to compute common dependencies once.
            X, *persisted_values = client.persist(
                [X, as_dask_array(row_values)] if is_dask(row_values) else [X]
            )
            futures += client.futures_of(persisted_values)
            chunk_lists = [self._wait_for_chunks(X, futures)]
            X = resolve_chunk_sizes(X)
            self.n_samples = X.shape[0]
            rows = _get_row_ranges(X)
            if row_values is not None:
                row_values = as_row_values(
                    persisted_values[0] if persisted_values else row_values,
                    X.chunks[0],
                    row_values_name,
                )
                chunk_lists.append(self._wait_for_chunks(client.persist(row_values), futures))
            self._submit_partitions(X, rows, chunk_lists, settings)
            futures += (checksums := self._map_partitions(get_checksum))
            self.checksums = frozenset(client.gather(checksums))

    def _get_workers(self) -> dict[str, dict[str, Any]]:
        return self.client.scheduler_info(n_workers=-1)["workers"]

    def _submit_partitions(
        self,
        X: da.Array,
        row_ranges: dict[int, range],
        chunk_lists: list[list[Any]],
        settings: WorkerSettings,
    ) -> None:
        chunks = chunk_lists[0]
        workers = self._get_workers()
        workers_by_key = self.client.who_has([chunks[i] for i in row_ranges])
        chunks_by_worker: dict[Any, list[int]] = defaultdict(list)
        for i in row_ranges:
            holders = workers_by_key[chunks[i].key]
            address = min(holders, key=lambda holder: len(chunks_by_worker[holder]), default=None)
            chunks_by_worker[address].append(i)
        for address, chunk_indices in chunks_by_worker.items():
            worker_row_count = sum(len(row_ranges[i]) for i in chunk_indices)
            n_partitions = 1
            if worker := workers.get(address):
                _check_worker_memory(X, worker_row_count, [worker], f"The worker {address}")
                n_partitions = worker["nthreads"]
            n_partitions = min(n_partitions, len(chunk_indices))
            restrictions = {"workers": address, "allow_other_workers": True} if address else {}
            for group in (chunk_indices[i::n_partitions] for i in range(n_partitions)):
                metadata = ChunkMetadata(
                    [row_ranges[i] for i in group], X.shape[1], X.dtype, worker_row_count
                )
                build_partition = functools.partial(
                    build_worker_partition, settings._replace(thread_count=n_partitions), metadata
                )
                parts = [chunk_list[i] for chunk_list in chunk_lists for i in group]
                key = _make_group_key("partition")
                self.partitions.append(
                    self.client.submit(build_partition, *parts, key=key, **restrictions)
                )

    def _wait_for_chunks(self, array: da.Array, owned_futures: list[Any]) -> list[Any]:
        """Wait for the chunks of `array`, and return their futures in order."""
        from distributed import futures_of, wait

        futures = sorted(futures_of(array), key=lambda future: future.key[1:])
        owned_futures += futures
        for future in wait(futures).done:
            if future.status == "error":
                future.result()
        return futures

    @contextmanager
    def _release_on_error(self) -> Iterator[list[Any]]:
        """Yield a list for futures. On error, release them and the partitions.

        The traceback would otherwise keep them alive.
        """
        futures: list[Any] = []
        try:
            yield futures
        except BaseException:
            for future in *futures, *self.partitions:
                future.release()
            raise

    def run_call(
        self, call: TaskCall, merge: Callable[[list[Any]], Any] | None = None
    ) -> list[Any]:
        call.checksums = self.checksums
        with self._release_on_error() as owned_futures:
            owned_futures += (futures := self._map_partitions(call))
            while merge and len(futures) > _MERGE_FAN_IN:
                n_groups = -(-len(futures) // _MERGE_FAN_IN)
                group = _make_group_key("merge")
                futures = [
                    self.client.submit(_merge_results, merge, *futures[i::n_groups], key=(group, i))
                    for i in range(n_groups)
                ]
                owned_futures += futures
            return self.client.gather(futures)

    def _map_partitions(self, function: Callable[[WorkerPartition], Any]) -> list[Any]:
        # Dask sends the tasks of a group much larger than the cluster to any worker.
        group = _make_group_key("pass")
        keys = [(group, i) for i in range(len(self.partitions))]
        # Centers pass through the scheduler to survive a lost worker, so the warning is moot.
        config = {"distributed.admin.large-graph-warning-threshold": sys.maxsize}
        with _config_lock, dask.config.set(config):
            return self.client.map(function, self.partitions, key=keys)


def _merge_results(merge: Callable[[list[Any]], Any], *parts: Any) -> Any:
    """Takes `*parts`, because some Dask releases do not resolve futures inside a list."""
    return merge(list(parts))


def _make_group_key(name: str) -> str:
    return f"gpucluster-{name}-{uuid.uuid4().hex}"


def _check_worker_memory(
    X: da.Array, n_rows: float, workers: list[dict[str, Any]], owner_name: str
) -> None:
    """Each pass needs all chunks in memory, so a worker with too many would pause or be killed."""
    limits = [worker["memory_limit"] for worker in workers]
    n_bytes = n_rows * _get_row_bytes(X)
    if (
        limits
        and all(limits)
        and not is_on_gpu(get_dask_meta(X))
        and n_bytes > _MAX_MEMORY_FRACTION * sum(limits)
    ):
        raise MemoryError(
            f"{owner_name} would hold {format_size(n_bytes)} of X, which needs a memory limit of "
            f"{format_size(n_bytes / _MAX_MEMORY_FRACTION)}, but has "
            f"{format_size(sum(limits))}. Add workers or wait for them, "
            "distribute the chunks evenly, or stream the rows from a file."
        )


def _get_row_bytes(X: da.Array) -> int:
    return X.shape[1] * X.dtype.itemsize


class LocalPlacement:
    """Without a cluster, this process is the only worker and computes chunks on demand."""

    def __init__(
        self, X: da.Array, row_values: Any, row_values_name: str, settings: WorkerSettings
    ) -> None:
        X = resolve_chunk_sizes(X)
        self.n_samples = X.shape[0]
        rows = _get_row_ranges(X)
        if row_values is not None:
            row_values = check_chunk_shape(
                as_row_values(row_values, X.chunks[0], row_values_name).compute(), (self.n_samples,)
            )
        X = X.map_blocks(cast_chunk, X.dtype, meta=get_dask_meta(X))
        checksums: dict[int, int] = {}

        @functools.lru_cache(1)
        def compute_rows(first: int, last: int) -> Any:
            shape = rows[last].stop - rows[first].start, X.shape[1]
            values = check_chunk_shape(X.blocks[first : last + 1].compute(), shape)
            checksum = compute_checksum([values])
            check_deterministic(checksums.setdefault(first, checksum) == checksum)
            return values

        # A batch of chunks uses all cores, and computes shared dependencies such as a mean once.
        budget = settings.budget or get_available_host_memory(with_swap=False)
        batch_rows = max(1, budget // (_BATCHES_IN_BUDGET * _get_row_bytes(X)))
        partitions = []
        for _, group in itertools.groupby(rows, lambda i: rows[i].start // batch_rows):
            batch = list(group)
            start = rows[batch[0]].start
            stop = rows[batch[-1]].stop
            source = _LazyBatch(
                functools.partial(compute_rows, batch[0], batch[-1]), stop - start, X
            )
            partitions.append(
                Partition(start, source, None if row_values is None else row_values[start:stop])
            )
        self.partition = WorkerPartition(partitions, settings)

    def run_call(
        self, call: TaskCall, merge: Callable[[list[Any]], Any] | None = None
    ) -> list[Any]:
        return [call(self.partition)]


class _LazyBatch:
    """A source that is computed when it is read."""

    def __init__(self, compute_rows: Callable[[], Any], rows: int, X: da.Array) -> None:
        self.compute_rows = compute_rows
        self.shape = (rows, X.shape[1])

    def __getitem__(self, rows: slice) -> Any:
        return self.compute_rows()[rows]
