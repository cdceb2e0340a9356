"""Streams that defer each copy until a synchronization, so a missing one reads invalid data."""

import threading

import numpy as np

from . import devices

_lock = threading.Lock()


class Event:
    def __init__(self, copies=()):
        self._copies = list(copies)

    def synchronize(self):
        with _lock:
            for copy in self._copies:
                while copy:
                    np.copyto(*copy.pop())


class CurrentStream:
    """Kernels run synchronously, so this stream has no pending work."""

    def record(self):
        return Event()

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        devices.synchronize_device()


class Stream(CurrentStream):
    copies = 0

    def __init__(self, non_blocking=False):
        assert non_blocking, "its copies would wait for the kernels on the default stream"
        self._pending = []

    def copy(self, target, source):
        assert isinstance(source.base, bytearray), "only a copy from pinned memory is asynchronous"
        Stream.copies += 1
        target.view(np.uint8).fill(0xFF)  # a kernel that still reads the old rows gets NaN
        with _lock:
            self._pending = [*filter(None, self._pending), [(target, source)]]

    def record(self):
        return Event(self._pending)

    def synchronize(self):
        self.record().synchronize()
