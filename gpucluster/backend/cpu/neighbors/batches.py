"""Run tree queries in kernel calls of bounded duration, however weakly the tree prunes."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ...jit.threads import ParallelFor
from ...progress import ProgressCallback
from ..distance.tile import PANEL, estimate_pair_ns
from .exact_tree import MODE_OFF
from .query import ABORTED, COUNTER_PITCH, INCOMPLETE, QueryBatch, QueryContext, count_scratch_words

_TARGET_SECONDS_PER_CALL = 0.1
MAX_CALL_NANOSECONDS = 3e8
"""The estimated run time after which a thread defers its remaining queries to the next call."""

MAX_REFINED_ROWS = 96
"""Exact distances per query at which a panel restarts with float64 boxes.

`run_queries` adds 4 for each requested neighbor.
"""

# Refining all rows for a few outliers takes less time and memory than building float64 boxes.
_MAX_OUTLIER_PANELS = 2
_MAX_OUTLIER_SCANS = 8

Fallback = Callable[[QueryContext], QueryContext]
"""Returns the given context with float64 boxes enabled for all queries."""


def run_queries(
    kernel: Callable[..., None],
    context: QueryContext,
    query: Any,
    on_progress: ProgressCallback,
    fallback: Fallback | None,
    *,
    workspace_size: int = 0,
    batch_size: int = PANEL,
    neighbor_count: int = 0,
) -> None:
    """Run `kernel(work_range, context, query, batch, scratch)` over items of `batch_size` queries.

    The pruning rate is not known in advance, so the item count per call grows while calls stay
    short. If `fallback` is given, `kernel` must be able to restart a panel of queries.
    """
    n_samples = len(context.tree.order)
    word_count = context.tree.coords.shape[1] + context.tree.packed_panels.shape[1]
    query_count = len(context.query_positions) or len(context.queries.order)
    query_start = 0
    pair_nanoseconds = estimate_pair_ns(word_count + 3 * context.exact.panels.shape[1])
    item_nanoseconds = batch_size * (50 + n_samples * pair_nanoseconds)
    item_count = 8 + int(1e9 * _TARGET_SECONDS_PER_CALL / item_nanoseconds)
    max_refined = batch_size * (MAX_REFINED_ROWS + 4 * neighbor_count)
    if context.exact.mode != MODE_OFF and not len(context.exact.query_regions):
        fallback = None
    while query_start < query_count:
        remaining_items = -((query_start - query_count) // batch_size)
        parallel_for = ParallelFor(
            min(item_count, remaining_items), item_nanoseconds, chunks_per_thread=32
        )
        start_time = time.perf_counter()
        shape = query_start, batch_size, max_refined
        _run_batch(parallel_for, kernel, context, query, fallback, workspace_size, shape)
        seconds = time.perf_counter() - start_time + 1e-6
        item_nanoseconds = 1e9 * seconds * parallel_for.n_threads / parallel_for.n_items
        growth_factor = min(8, _TARGET_SECONDS_PER_CALL / seconds)
        item_count = max(4 * parallel_for.n_threads, int(item_count * growth_factor))
        n_completed = min(parallel_for.n_items * batch_size, query_count - query_start)
        query_start += n_completed
        on_progress(n_completed)


def _run_batch(
    parallel_for: ParallelFor,
    kernel: Callable[..., None],
    context: QueryContext,
    query: Any,
    fallback: Fallback | None,
    workspace_size: int,
    shape: tuple[int, int, int],
) -> None:
    query_start, batch_size, max_refined = shape
    max_outlier_refined = _MAX_OUTLIER_SCANS * len(context.tree.order)
    is_done = np.zeros(parallel_for.n_items, np.uint8)
    while True:
        n_features = context.X.values.shape[1]
        word_count = context.tree.coords.shape[1] + context.tree.packed_panels.shape[1]
        pair_nanoseconds = estimate_pair_ns(word_count + 6 * context.exact.panels.shape[1])
        leaf_nanoseconds = 10 + PANEL * pair_nanoseconds
        counters = np.zeros((1 + parallel_for.n_threads, COUNTER_PITCH), np.int64)
        batch = QueryBatch(
            first=query_start,
            batch_size=batch_size,
            max_refined=max_refined if fallback else 2**62,
            max_nanoseconds=MAX_CALL_NANOSECONDS,
            leaf_nanoseconds=leaf_nanoseconds,
            refine_nanoseconds=20.0 + 2 * n_features,
            counters=counters,
            is_done=is_done,
        )
        scratch_size = count_scratch_words(context) + workspace_size
        scratch = parallel_for.allocate_scratch(scratch_size, np.float32)
        parallel_for.run_kernel(kernel, context, query, batch, scratch)
        if not counters[0, INCOMPLETE]:
            return
        abort_count = counters[:, ABORTED].sum()
        if not fallback or not abort_count:
            continue
        if abort_count <= _MAX_OUTLIER_PANELS and max_refined < max_outlier_refined:
            max_refined = max_outlier_refined
            continue
        with contextlib.suppress(MemoryError):  # the float64 boxes are only an optimization
            context = fallback(context)
        fallback = None
