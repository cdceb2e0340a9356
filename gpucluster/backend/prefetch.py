"""Loading of the next block of rows on a background thread."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch_blocks(block_loaders: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """Yield each loader's result in order. Loader `i` starts once result `i - 2` is consumed."""
    with ThreadPoolExecutor(1, thread_name_prefix="gpucluster-reader") as executor:
        next_future = None
        for load_block in block_loaders:
            current_future = next_future
            next_future = executor.submit(load_block)
            if current_future:
                yield current_future.result()
        if next_future:
            yield next_future.result()
