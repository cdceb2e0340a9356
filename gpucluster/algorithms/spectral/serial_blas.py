"""Limits BLAS to one thread, because the rounding of its results depends on the thread count."""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_exit_stack = ExitStack()
_reference_count = 0
_get_controller = functools.cache(ThreadpoolController)

_ACCELERATE_PATH = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_BLAS_THREADING_SINGLE_THREADED = 1


@functools.cache
def _load_accelerate() -> ctypes.CDLL | None:
    """Load Apple's BLAS, if it has the threading functions that macOS 15 added."""
    if sys.platform == "darwin":
        with suppress(OSError):
            library = ctypes.CDLL(_ACCELERATE_PATH)
            return library if hasattr(library, "BLASSetThreading") else None
    return None


@contextmanager
def _limit_accelerate() -> Iterator[None]:
    """threadpoolctl does not control Accelerate, whose setting is thread-local."""
    with ExitStack() as stack:
        if library := _load_accelerate():
            stack.callback(library.BLASSetThreading, library.BLASGetThreading())
            library.BLASSetThreading(_BLAS_THREADING_SINGLE_THREADED)
        yield


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """The limit is process-wide, so the last thread to exit restores the previous setting."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _exit_stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        with _limit_accelerate():
            yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _exit_stack.close()
