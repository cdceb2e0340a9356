"""The current device's available memory, under CuPy's pool or another library's allocator.

Importing cuML, or starting a dask-cuda worker with a pool, replaces CuPy's allocator with RMM's.
The driver counts such a pool's idle memory as used, and the pool does not report it.
"""

from typing import Any

import cupy

from ..memory import MAX_UNCHECKED_BYTES

_CACHED_FRACTION = 1 / 16
_PROBE_COUNT = 5


def _get_active_pool() -> Any:
    """Return the CuPy pool that serves allocations, or `None` under any other allocator."""
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    return pool if hasattr(pool, "free_bytes") else None


def get_max_available_bytes() -> int:
    """Return an upper bound: a larger allocation is certain to fail."""
    free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
    if (pool := _get_active_pool()) is None:
        return total_bytes
    free_bytes += pool.free_bytes()
    limit = pool.get_limit()
    return min(free_bytes, limit - pool.used_bytes()) if limit else free_bytes


def get_available_bytes() -> int:
    """Return the allocatable bytes. Under another allocator, bisect with trial allocations."""
    if _get_active_pool() is not None:
        return get_max_available_bytes()
    # Requests beyond the driver's free memory cannot make a pool grow.
    low, high = cupy.cuda.runtime.memGetInfo()
    for _ in range(_PROBE_COUNT):
        middle = (low + high) // 2
        try:
            cupy.cuda.alloc(middle)
            low = middle
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
            high = middle
    return low


def trim_idle_memory(total_bytes: int) -> None:
    """Release the pool's idle blocks, unless they are a small fraction of `total_bytes`.

    Freeing and allocating them again synchronizes the device, and takes longer than a small fit.
    """
    pool = _get_active_pool()
    if pool and pool.free_bytes() > max(MAX_UNCHECKED_BYTES, _CACHED_FRACTION * total_bytes):
        pool.free_all_blocks()


def release_idle_memory() -> None:
    """Return all idle device memory and pinned memory to the driver."""
    if pool := _get_active_pool():
        pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
