"""The bound on the work of a launch.

Windows resets a GPU whose kernel runs for 2 s, and `KeyboardInterrupt` is delivered only between
launches. Work is counted in float32 operations on one feature of one pair of rows. Kernels that
read their input a fixed number of times need no bound, since device memory limits their input.
"""

from collections.abc import Iterator

import numpy as np

from ..packing import L2_EXPANDED_16BIT
from .launch import get_device_limits, synchronize_stream

MAX_WORK_PER_SM = 8e9
"""About 0.25 s on the slowest supported multiprocessor."""

FLOAT64_WORK = 32
"""The work of a float64 term. Consumer GPUs run float64 at 1/32 or 1/64 of their float32 rate."""

_REDUCTION_WORK = 4
_TENSOR_CORE_SPEEDUP = 8
_THREADS_PER_BLOCK = 256


def get_max_work() -> float:
    return MAX_WORK_PER_SM * get_device_limits().sm_count


def estimate_pair_work(distance_op: int, feature_count: int, dtype: np.dtype) -> float:
    """Return the work of one approximate distance in a tile."""
    if distance_op == L2_EXPANDED_16BIT:
        return feature_count / _TENSOR_CORE_SPEEDUP + _REDUCTION_WORK
    return (feature_count + _REDUCTION_WORK) * (FLOAT64_WORK if dtype.itemsize == 8 else 1)


class WorkLimiter:
    """Keeps each launch, and the launches between two synchronizations, within `max_work`."""

    def __init__(self) -> None:
        self.max_work = get_max_work()
        self.queued_work = 0.0

    def reserve_work(self, work: float) -> None:
        """Call before a launch. It synchronizes if the queue would exceed the bound."""
        if self.queued_work and self.queued_work + work > self.max_work:
            synchronize_stream()
            self.queued_work = 0.0
        self.queued_work += work

    def list_ranges(self, count: int, item_work: float, alignment: int = 1) -> list[range]:
        """Return one range per launch. Each length but the last is a multiple of `alignment`."""
        length = alignment * max(1, int(self.max_work / (item_work * alignment)))
        return [range(start, min(count, start + length)) for start in range(0, count, length)]

    def split_items(self, count: int, item_work: float, alignment: int = 1) -> Iterator[range]:
        """Yield the ranges of `list_ranges`, reserving the work of each."""
        for items in self.list_ranges(count, item_work, alignment):
            self.reserve_work(len(items) * item_work)
            yield items

    def split_jobs(self, count: int, job_work: float) -> Iterator[range]:
        """`split_items` for jobs of one block each, in multiples of the multiprocessor count."""
        return self.split_items(count, job_work, get_device_limits().sm_count)

    def split_threads(self, count: int, thread_work: float) -> Iterator[range]:
        """`split_items` for one thread an item, so that a launch has a block for every SM."""
        return self.split_items(
            count, thread_work, _THREADS_PER_BLOCK * get_device_limits().sm_count
        )
