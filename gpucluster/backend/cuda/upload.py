"""Host-to-device copies through pinned staging buffers, which several threads fill.

A copy from pageable memory is limited by one core's `memcpy`. Here each thread fills one of its two
pinned buffers while the other is transferred. The copies run on a separate stream, which events
order against the caller's stream.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import cupy
import numpy as np
from joblib import cpu_count

from ..matrix import Array
from ..prefetch import prefetch_blocks

CHUNK_BYTES = 2**21
MIN_BYTES_FOR_STAGING = 2**24
_MAX_THREAD_COUNT = 8


@functools.cache
def _count_threads() -> int:
    return min(_MAX_THREAD_COUNT, cpu_count())


def copy_to_device(array: np.ndarray) -> Array:
    """Return a C-ordered copy on the current device. `cupy.asarray` would pin a full host copy."""
    target = cupy.empty(array.shape, array.dtype)
    if array.nbytes < MIN_BYTES_FOR_STAGING:
        target.set(np.asarray(array, order="C"))
    else:
        stream = cupy.cuda.Stream(non_blocking=True)
        # The pool may return memory that queued kernels still use.
        stream.wait_event(cupy.cuda.get_current_stream().record())
        _copy_in_chunks(array, target, stream)
    return target


def _copy_in_chunks(source: np.ndarray, target: Array, stream: Any) -> None:
    """Block until `target` is complete. `source` may have any strides."""
    if source.flags.c_contiguous:
        source = source.reshape(-1)
        target = target.reshape(-1)
    row_bytes = source.nbytes // len(source)
    chunk_rows = max(1, CHUNK_BYTES // row_bytes)
    starts = range(0, len(source), chunk_rows)
    thread_count = min(_count_threads(), len(starts))

    def copy_chunks(thread_index: int) -> None:
        with target.device:
            buffers = [cupy.cuda.alloc_pinned_memory(chunk_rows * row_bytes) for _ in range(2)]
            events: list[Any] = []
            try:
                for chunk_index, start in enumerate(starts[thread_index::thread_count]):
                    if chunk_index >= 2:
                        events.pop(0).synchronize()
                    rows = source[start : start + chunk_rows]
                    buffer = buffers[chunk_index % 2]
                    staged: np.ndarray = np.ndarray(rows.shape, rows.dtype, buffer)
                    staged[...] = rows
                    target[start : start + chunk_rows].set(staged, stream)
                    events.append(stream.record())
            finally:
                stream.record().synchronize()  # before the pinned pool reuses the buffers

    with ThreadPoolExecutor(thread_count, thread_name_prefix="gpucluster-upload") as pool:
        list(pool.map(copy_chunks, range(thread_count)))


def stream_to_device(
    device: int, block_loaders: Iterable[Callable[[], np.ndarray]], max_block_bytes: int
) -> Iterator[Array]:
    """Yield device blocks with double buffering: each upload overlaps the previous block's work."""
    compute_stream = cupy.cuda.get_current_stream()
    copy_stream = cupy.cuda.Stream(non_blocking=True)
    buffers = [cupy.empty(max_block_bytes, np.uint8) for _ in range(2)]

    def upload_block(
        load_block: Callable[[], np.ndarray], buffer: Array, buffer_free_event: Any
    ) -> Array:
        rows = load_block()
        with cupy.cuda.Device(device):
            block = buffer[: rows.nbytes].view(rows.dtype).reshape(rows.shape)
            copy_stream.wait_event(buffer_free_event)
            _copy_in_chunks(rows, block, copy_stream)
            return block

    # When an uploader is created, all work on its buffer's previous block precedes the event.
    block_uploaders = (
        functools.partial(upload_block, load_block, buffers[i % 2], compute_stream.record())
        for i, load_block in enumerate(block_loaders)
    )
    with closing(prefetch_blocks(block_uploaders)) as blocks:
        yield from blocks
