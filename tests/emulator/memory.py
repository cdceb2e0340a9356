"""Device memory: poisoned on allocation, with a canary before it and a guard page after it."""

import ctypes
import mmap
import weakref

import numpy as np

from . import devices

DEVICE_MEMORY_BYTES = 8 * 2**30
_CANARY = 0xA5
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class OutOfMemoryError(MemoryError):
    pass


class Pool:
    """A pool without a cache. As in CuPy, `limit == 0` means unlimited."""

    used = 0
    limit = 0

    def malloc(self, size):
        return Buffer(size)

    def free_all_blocks(self):
        pass

    def free_bytes(self):
        return 0

    def used_bytes(self):
        return Pool.used

    def get_limit(self):
        return Pool.limit

    def set_limit(self, size):
        Pool.limit = size

    @staticmethod
    def record_allocation(size):
        if size > 0 and Pool.used + size > (Pool.limit or DEVICE_MEMORY_BYTES):
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
        Pool.used += size


class Buffer:
    def __init__(self, size, is_global=True):
        self.device = devices.get_current_device()
        devices.operation_counts["allocations"] += size > 0 and is_global
        Pool.record_allocation(size)
        weakref.finalize(self, Pool.record_allocation, -size)
        padded_size = -(-size // 16) * 16  # kernels may rely on this alignment
        accessible_size = -(-(padded_size + 256) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(
            mmap.mmap(-1, accessible_size + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8
        )
        if _mprotect(pages.ctypes.data + accessible_size, mmap.PAGESIZE, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
        start = accessible_size - padded_size
        self.bytes = pages[start : start + size]
        self.bytes.fill(0xFF)
        self._canaries = pages[start - 256 : start], pages[start + size : accessible_size]
        for canary in self._canaries:
            canary.fill(_CANARY)

    def is_intact(self):
        return not any(canary.tobytes().strip(bytes([_CANARY])) for canary in self._canaries)
