"""Progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..backend.progress import ProgressCallback, ignore_progress


@contextmanager
def track_progress(verbose: int, title: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback that takes the newly completed units. An early exit completes the bar."""
    if not verbose:
        yield ignore_progress  # a GPU then needs no synchronization to report progress
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=title, unit=unit) as bar:
        yield bar.update
        bar.total = bar.n
