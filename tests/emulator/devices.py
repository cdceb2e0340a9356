"""The devices of the CuPy mock, and counters of the operations on them."""

import threading
from collections import Counter
from contextlib import AbstractContextManager

DEVICE_COUNT = 1
SHARED_MEMORY_BYTES = 64 * 1024  # as on sm_75, which has the minimum

operation_counts = Counter()
"""Totals of kernel `launches`, CuPy `operations`, host `synchronizations`, `stalls` (launches on an
idle device after a synchronization), `allocations`, `uploaded_bytes` and `downloaded_bytes`."""

busy_devices = set()
"""The devices with work enqueued since their last synchronization."""


class _DeviceStack(threading.local):
    """As in CUDA, each thread starts on device 0."""

    def __init__(self):
        self.stack = [0]


_device_stack = _DeviceStack()


def get_current_device():
    return _device_stack.stack[-1]


def enqueue_operation(counter_name):
    operation_counts[counter_name] += 1
    busy_devices.add(get_current_device())


def synchronize_device(device=None, count=1):
    operation_counts["synchronizations"] += count
    busy_devices.discard(get_current_device() if device is None else device)


class Device(AbstractContextManager):
    compute_capability = "75"

    def __init__(self, index=None):
        self.id = get_current_device() if index is None else index
        assert self.id < DEVICE_COUNT
        # One multiprocessor keeps grids small, which exercises the grid-stride loops.
        self.attributes = {
            "MultiProcessorCount": 1,
            "MaxSharedMemoryPerBlockOptin": SHARED_MEMORY_BYTES,
            "KernelExecTimeout": 1,
        }

    def __enter__(self):
        _device_stack.stack.append(self.id)
        return self

    def __exit__(self, *error):
        _device_stack.stack.pop()

    def synchronize(self):
        synchronize_device(self.id)
