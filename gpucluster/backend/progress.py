"""The callback through which a long primitive reports its progress."""

from collections.abc import Callable

ProgressCallback = Callable[[int], object]
"""Receives the number of newly completed rows or queries.

`KeyboardInterrupt` is delivered at the same intervals.
"""


def ignore_progress(n_completed: int) -> None:
    """The default `ProgressCallback`, which does nothing."""
