"""The thread pool of the CPU backend, and the Python side of the parallel-for in scheduler.py."""

import ctypes
import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

import numpy as np
from joblib import cpu_count

from .scheduler import CACHE_LINE_WORDS, IS_AWAKE, YIELD_FUNCTION, WorkRange, run_worker_loop

# In estimated nanoseconds. `KeyboardInterrupt` is delivered only between kernel calls.
_MIN_NS_PER_THREAD = 1.2e4
_MIN_NS_PER_CHUNK = 3e4
_MAX_NS_PER_CALL = 3e8

_MAX_THREADS = max(64, os.cpu_count() or 1)

_thread_limit: int | None = None


def set_num_threads(count: int | None) -> None:
    """Set the maximum number of CPU threads for all later calls in this process.

    Results do not depend on the number of threads.

    Parameters
    ----------
    count : int or None
        A positive number of threads. `None` restores the default: `OMP_NUM_THREADS` if it is set,
        else the number of cores available to this process.
    """
    global _thread_limit
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise ValueError(
            f"The number of threads must be a positive integer or None; got {count!r}."
        )
    _thread_limit = None if count is None else int(count)


def get_num_threads() -> int:
    """Return the maximum number of CPU threads that a call would use now.

    Returns
    -------
    count : int
        The value passed to `set_num_threads`, or else its default.
    """
    if _thread_limit is not None:
        return _thread_limit
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) > 0 else _count_usable_cores()


@functools.cache
def _count_usable_cores() -> int:
    return cpu_count()


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Cached by `process_id`, since threads do not survive a fork. Threads start on demand."""
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="gpucluster")


class _WorkerGroup(threading.local):
    """The `job_state` of each calling thread (see scheduler.py)."""

    process_id = 0

    def wake_workers(self, n_workers: int) -> int:
        """Start those of the first `n_workers` that are idle. Return the address of `job_state`."""
        if self.process_id != os.getpid():
            self.job_state = np.zeros(IS_AWAKE + CACHE_LINE_WORDS * _MAX_THREADS, np.int64)
            self.job_state[YIELD_FUNCTION] = _get_yield_address()
            self.address = self.job_state.ctypes.data
            self.awake_flags = self.job_state[IS_AWAKE::CACHE_LINE_WORDS].data
            self.process_id = os.getpid()
        for worker_id in range(1, n_workers + 1):
            if not self.awake_flags[worker_id]:
                try:
                    self.awake_flags[worker_id] = 1
                    _get_thread_pool(self.process_id).submit(
                        run_worker_loop, self.job_state, worker_id
                    )
                except BaseException as error:
                    self.awake_flags[worker_id] = 0
                    # `submit` fails after the main thread exits; the caller then works alone.
                    if not isinstance(error, RuntimeError):
                        raise
        return self.address


def _get_yield_address() -> Any:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


_worker_group = _WorkerGroup()
_get_full_range = functools.lru_cache(64)(functools.partial(WorkRange, 0))


def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Allocate an uninitialized array that starts at a cache line boundary."""
    buffer = np.empty(size + 16, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + size]


class ParallelFor:
    """A split of `range(n_items)` into chunks, based on the time estimate `ns_per_item`.

    A long job has `chunks_per_thread` chunks per thread, for load balancing. The chunk size is at
    most `max_chunk_size` before it is rounded up to a multiple of `alignment`.
    """

    def __init__(
        self,
        n_items: int,
        ns_per_item: float,
        *,
        max_chunk_size: int = 0,
        chunks_per_thread: int = 8,
        alignment: int = 1,
    ) -> None:
        self.n_items = n_items
        self.total_ns = n_items * ns_per_item
        self.n_threads = 1
        n_chunks = 1
        if self.total_ns >= 2 * _MIN_NS_PER_THREAD:
            self.n_threads = min(
                get_num_threads(), int(self.total_ns / _MIN_NS_PER_THREAD), _MAX_THREADS
            )
            n_balanced_chunks = min(
                chunks_per_thread * self.n_threads, self.total_ns / _MIN_NS_PER_CHUNK
            )
            n_chunks = int(max(n_balanced_chunks, self.total_ns / _MAX_NS_PER_CALL, 1))
        if max_chunk_size:
            n_chunks = max(n_chunks, -(-n_items // max_chunk_size))
        n_chunks += -n_chunks % self.n_threads
        self.chunk_size = -(-n_items // (n_chunks * alignment)) * alignment

    def allocate_scratch(self, size: int, dtype: Any) -> np.ndarray:
        """Allocate a row per thread, padded so that `size` items have their own cache lines."""
        return np.empty((self.n_threads, size + 32), dtype)

    def run_kernel(self, kernel: Any, *args: Any) -> None:
        """Call `kernel(work_range, *args)` for each chunk."""
        if self.chunk_size >= self.n_items:
            kernel(_get_full_range(self.n_items), *args)
            return
        n_worker_slots = self.n_threads - 1
        items_per_round = self.chunk_size * self.n_threads
        items_per_call = items_per_round * max(
            1, int(_MAX_NS_PER_CALL * self.n_items / (self.chunk_size * self.total_ns))
        )
        for start in range(0, self.n_items, items_per_call):
            stop = min(start + items_per_call, self.n_items)
            kernel(
                WorkRange(
                    start,
                    stop,
                    0,
                    self.chunk_size,
                    n_worker_slots,
                    _worker_group.wake_workers(n_worker_slots),
                ),
                *args,
            )
