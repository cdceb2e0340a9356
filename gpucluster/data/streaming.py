"""Blockwise reading of dense host rows, and the decision whether to stream them.

A source has a two-dimensional `shape` and returns rows for `source[start:stop]`: an array, a memory
map, a data frame, a tensor, or an HDF5 or Zarr array.
"""

import functools
import mmap
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend.interop import is_cached_on_device, is_dask, is_on_gpu, is_sparse, read_host_rows
from ..backend.matrix import Array
from ..backend.memory import MAX_UNCHECKED_BYTES, format_size, get_memory_budget
from ..backend.protocols.backend import Backend

_N_EXTRA_BLOCKS = 3  # besides the current block: the next, its conversion and the previous
_LABEL_BYTES = 64  # to encode and count one pair of labels
_MAX_GAP_FOR_CONTIGUOUS_READ = 64  # mean index gap above which rows are read chunk by chunk


class RowRange(NamedTuple):
    source: Any
    start: int
    stop: int

    def read_rows(self) -> np.ndarray:
        rows = getattr(self.source, "iloc", self.source)  # pandas 2 slices a float index by label
        return read_host_rows(rows[self.start : self.stop], "X")


class StreamingPlan(NamedTuple):
    """The block size for a source that exceeds the memory budget."""

    dtype: np.dtype  # of a block on the host
    block_rows: int
    budget: int


def is_source(data: Any) -> bool:
    shape = getattr(data, "shape", ())
    is_sliceable = len(shape) == 2 and 0 not in shape and hasattr(data, "__getitem__")
    return is_sliceable and not (is_on_gpu(data) or is_sparse(data))


def plan_stream(
    sources: Sequence[Any],
    backend: Backend,
    result_bytes: int = 0,
    budget: int | None = None,
    host_limit: int | None = None,
    n_threads: int = 1,
) -> StreamingPlan | None:
    """Return `None` if the rows fit on the device or cannot be streamed.

    Each row needs `result_bytes` in addition. `host_limit` replaces the default budget on the CPU.
    The budget is divided among `n_threads`.
    """
    budget = budget or get_memory_budget() or (host_limit if backend.xp is np else None)
    budget = budget and max(1, budget // n_threads)
    if not (estimate := _estimate_memory(sources, backend, result_bytes, budget)):
        return None
    budget = budget or backend.get_available_memory() * 3 // (4 * n_threads)
    if estimate.total_bytes <= budget:
        return None
    block_rows = min(budget, backend.max_block_bytes) // estimate.row_bytes
    return StreamingPlan(estimate.dtype, max(1, block_rows), budget)


def check_resident_memory(data: Any, backend: Backend, row_bytes: int, operation: str) -> None:
    """Raise `MemoryError` unless all rows fit on the device, with an extra `row_bytes` each."""
    budget = get_memory_budget()
    if estimate := _estimate_memory([data], backend, row_bytes, budget):
        operation = (
            f"{operation} holds all rows at once, and for {data.shape[0]:,} x {data.shape[1]:,} it"
        )
        if budget and estimate.total_bytes > budget:
            raise MemoryError(
                f"{operation} needs {format_size(estimate.total_bytes)}, but the memory budget is "
                f"{format_size(budget)}."
            )
        backend.check_available_memory(estimate.total_bytes, operation)


class _MemoryEstimate(NamedTuple):
    dtype: np.dtype
    row_bytes: int  # bytes for a streamed row
    total_bytes: int  # for all rows at once, in addition to their current memory


def _estimate_memory(
    sources: Sequence[Any], backend: Backend, extra_row_bytes: int, budget: int | None
) -> _MemoryEstimate | None:
    """Return `None` for input that is certainly small enough, or is not a source."""
    first = sources[0]
    shape: Sequence[int] = getattr(first, "shape", ())
    if len(shape) != 2 or is_dask(first):
        return None
    n_samples = sum(source.shape[0] for source in sources)
    n_features = shape[1]
    max_total_bytes = n_samples * (_estimate_row_bytes(n_features, 8) + extra_row_bytes)
    if max_total_bytes <= (budget or MAX_UNCHECKED_BYTES):
        return None
    if not is_source(first) or is_cached_on_device(first):
        return None
    sample = getattr(first, "iloc", first)[:1]
    if is_sparse(sample):
        return None
    dtype = read_host_rows(sample, "X").dtype
    on_host = backend.xp is np
    itemsize = max(4, dtype.itemsize) if on_host else dtype.itemsize
    row_bytes = _estimate_row_bytes(n_features, itemsize) + extra_row_bytes
    in_place = on_host and itemsize == dtype.itemsize and _is_resident(first, dtype)
    return _MemoryEstimate(
        dtype,
        row_bytes + _N_EXTRA_BLOCKS * n_features * itemsize,
        n_samples * (row_bytes - in_place * n_features * itemsize),
    )


def _estimate_row_bytes(n_features: int, itemsize: int) -> int:
    """Return the bytes of a row, its packed copy and its per-row statistics."""
    return n_features * (itemsize + min(itemsize, 4)) + 48


def _is_resident(source: Any, dtype: np.dtype) -> bool:
    """Whether `source` is already in memory, in the dtype and layout that the kernels read."""
    if not (isinstance(source, np.ndarray) and source.dtype == dtype and source.flags.c_contiguous):
        return False
    while isinstance(source, np.ndarray):
        source = source.base
    return not isinstance(source, mmap.mmap)


def split_rows(source: Any, plan: StreamingPlan) -> list[RowRange]:
    n_samples = source.shape[0]
    block_rows = plan.block_rows
    return [
        RowRange(source, start, min(n_samples, start + block_rows))
        for start in range(0, n_samples, block_rows)
    ]


def stream_blocks(
    row_ranges: Sequence[RowRange], plan: StreamingPlan, backend: Backend
) -> Generator[Array, None, None]:
    """Yield each row range on the device. A block is valid until the iterator advances."""
    max_rows = max(row_range.stop - row_range.start for row_range in row_ranges)
    max_block_bytes = max_rows * row_ranges[0].source.shape[1] * plan.dtype.itemsize
    yield from backend.stream_to_device(
        (functools.partial(_read_as_dtype, row_range, plan.dtype) for row_range in row_ranges),
        max_block_bytes,
    )


def _read_as_dtype(row_range: RowRange, dtype: np.dtype) -> np.ndarray:
    return row_range.read_rows().astype(dtype, copy=False)


def gather_rows(
    source: Any, rows: np.ndarray, plan: StreamingPlan, columns: slice = slice(None)
) -> np.ndarray:
    """Gather the ascending `rows`, reading at most `plan.block_rows` rows at a time."""
    n_columns = len(range(source.shape[1])[columns])
    out = np.empty((len(rows), n_columns), plan.dtype)
    n_completed = 0
    chunk_rows = _get_chunk_rows(source)
    while n_completed < len(rows):
        if isinstance(source, np.ndarray):
            stop = n_completed + plan.block_rows
            out[n_completed:stop] = read_host_rows(source[rows[n_completed:stop], columns], "X")
        else:
            first = int(rows[n_completed])
            stop = int(rows.searchsorted(first + plan.block_rows))
            if rows[stop - 1] - first > _MAX_GAP_FOR_CONTIGUOUS_READ * (stop - n_completed):
                stop = min(stop, int(rows.searchsorted(first - first % chunk_rows + chunk_rows)))
            block = RowRange(source, first, int(rows[stop - 1]) + 1).read_rows()
            out[n_completed:stop] = block[rows[n_completed:stop] - first, columns]
        n_completed = stop
    return out


def _get_chunk_rows(source: Any) -> int:
    """Return the rows per storage chunk: HDF5 and Zarr decode a whole chunk to read one row."""
    chunks = getattr(source, "chunks", None)
    return chunks[0] if isinstance(chunks, tuple) and isinstance(chunks[0], int) else 1


def plan_label_batches(first: Any, second: Any, backend: Backend) -> list[slice]:
    """Return the slices in which to read two label arrays, or `[]` if both fit on the device."""
    shapes: list[Sequence[int]] = [getattr(labels, "shape", ()) for labels in (first, second)]
    if not all(shapes) or is_on_gpu(first) or is_on_gpu(second):
        return []
    n_samples = shapes[0][0]
    budget = get_memory_budget()
    if n_samples * _LABEL_BYTES <= (budget or MAX_UNCHECKED_BYTES):
        return []
    budget = budget or backend.get_available_memory() * 3 // 4
    batch_size = max(1, min(budget, 2**33) // _LABEL_BYTES)
    if batch_size >= n_samples:
        return []
    return [slice(start, start + batch_size) for start in range(0, n_samples, batch_size)]


class RowSubset:
    """A source that consists of the ascending `rows` of another source."""

    def __init__(self, source: Any, rows: np.ndarray, plan: StreamingPlan) -> None:
        self.source = source
        self.rows = rows
        self.plan = plan
        self.shape = len(rows), source.shape[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return gather_rows(self.source, self.rows[rows], self.plan)
