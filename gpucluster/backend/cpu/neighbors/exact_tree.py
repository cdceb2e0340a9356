"""Tree order and float64 boxes from exact coordinates (see backend/local_origins.py)."""

from typing import NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    allocate_on_stack,
    cast_pointer,
    load8,
    load8_masked,
    offset_pointer,
    reduce_max,
    reduce_min,
    select_lanes,
    splat8,
    store_vector,
)
from ...jit.vector import Pointer, maximum, minimum
from ...local_origins import MIXED_REGIONS, NO_REGION
from ...packing import L2_UNEXPANDED, LINF
from ..distance.tile import PANEL
from .selection import select_kth
from .tree_build import (
    LEAF_START,
    LEAF_STOP,
    NODE_RECORD_SIZE,
    RIGHT_CHILD,
    count_nodes,
    split_levels,
    split_node_record,
)

MODE_OFF, MODE_LOCAL, MODE_OVERLAY = range(3)
"""Values of `ExactTables.mode`.

With `MODE_LOCAL`, projected coordinates are valid only for a query and a node of the same region,
and all other pairs use float64 boxes. With `MODE_OVERLAY`, a node must pass both tests.
"""

MIN_ROW, REGION = range(2)
EXACT_HALF_DIAGONAL, EXACT_BOX_BOUNDS = range(2)
"""Box layout: `distance_op` of the half diagonal, then each coordinate's minimum and maximum."""

LEAF_PITCH = PANEL + 1


class ExactTables(NamedTuple):
    mode: int
    padding: float  # the relative error of the coordinates
    queries: np.ndarray  # (n_queries, d) float64, by row index
    query_regions: np.ndarray  # int32, by row index; empty if no query has a region
    panels: np.ndarray  # (n_leaves, d, PANEL) float64
    leaves: np.ndarray  # (n_leaves, LEAF_PITCH) int32: row indices, then the leaf's region
    boxes: np.ndarray  # (n_nodes, EXACT_BOX_BOUNDS + 2 * d) float64
    nodes: np.ndarray  # (n_nodes, 2) int32: `MIN_ROW` and `REGION`


NO_REGIONS = np.empty(0, np.int32)
_NO_ROWS = np.empty((0, 0))
_NO_INDICES = np.empty((0, 0), np.int32)
NO_TABLES = ExactTables(
    mode=MODE_OFF,
    padding=0.0,
    queries=_NO_ROWS,
    query_regions=NO_REGIONS,
    panels=np.empty((0, 0, 0)),
    leaves=_NO_INDICES,
    boxes=_NO_ROWS,
    nodes=_NO_INDICES,
)


@jit_inline
def _find_widest_column(values: np.ndarray, rows: Pointer, count: int) -> tuple[int, float, float]:
    """Return the column in which `rows` have the largest extent, its minimum, and that extent."""
    d = values.shape[1]
    minima = allocate_on_stack(np.float64)
    maxima = allocate_on_stack(np.float64)
    widest_column = 0
    min_value = 0.0
    extent = 0.0
    for first in range(0, d, 8):
        low = splat8(np.inf)
        high = splat8(-np.inf)
        for i in range(count):
            vector = load8_masked(values, np.int64(rows[i]) * d + first, d - first)
            low = minimum(vector, low)
            high = maximum(vector, high)
        store_vector(minima, 0, low)
        store_vector(maxima, 0, high)
        for j in range(8):
            if maxima[j] - minima[j] > extent:
                widest_column = first + j
                min_value = minima[j]
                extent = maxima[j] - minima[j]
    return widest_column, min_value, extent


@jit_function
def _select_rows(
    values: np.ndarray, rows: Pointer, count: int, rank: int, scratch: Pointer, pitch: int
) -> None:
    """Move the `rank` rows that are lowest in the widest column to the front.

    Rows that tie with the split value in float32 are partitioned again by their own widest column,
    so a split through a dense cluster or a repeated value still separates the rows spatially.
    """
    keys = scratch
    lower = offset_pointer(scratch, pitch)
    higher = offset_pointer(scratch, 2 * pitch)
    tied_rows = cast_pointer(lower, np.int32)
    greater_rows = cast_pointer(higher, np.int32)
    while 0 < rank < count:
        column, minimum, extent = _find_widest_column(values, rows, count)
        if extent == 0:
            return
        for i in range(count):
            keys[i] = (
                offset_pointer(values, np.int64(rows[i]) * values.shape[1])[column] - minimum
            ) / extent
        split_value = select_kth(keys, count, rank, lower, higher)
        n_less = n_tied = n_greater = 0
        for i in range(count):
            rows[n_less] = tied_rows[n_tied] = greater_rows[n_greater] = rows[i]
            n_less += keys[i] < split_value
            n_tied += keys[i] == split_value
            n_greater += keys[i] > split_value
        for i in range(n_tied):
            rows[n_less + i] = tied_rows[i]
        for i in range(n_greater):
            rows[n_less + n_tied + i] = greater_rows[i]
        rows = offset_pointer(rows, n_less)
        count = n_tied
        rank -= n_less


@jit_kernel
def _split_nodes(
    work_range: WorkRange,
    roots: np.ndarray,
    is_recursive: bool,
    values: np.ndarray,
    order: np.ndarray,
    node_records: np.ndarray,
    scratch: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    for item in range(work_range.start, work_range.stop):
        root = np.int64(offset_pointer(roots, item)[0])
        for node in range(
            root,
            root + count_nodes(offset_pointer(node_records, root * NODE_RECORD_SIZE), is_recursive),
        ):
            node_record = offset_pointer(node_records, node * NODE_RECORD_SIZE)
            start = np.int64(node_record[LEAF_START]) * PANEL
            stop = np.int64(node_record[LEAF_STOP]) * PANEL
            if stop - start > PANEL:
                rank = split_node_record(node_record, node) * PANEL
                count = (stop if stop < order.size else order.size) - start
                rows = offset_pointer(order, start)
                pitch = scratch.shape[1]
                _select_rows(values, rows, count, rank, offset_pointer(scratch, start), pitch)


def build_exact_order(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row order and node records of a k-d tree over C-contiguous float64 `values`."""
    n, d = values.shape
    leaf_count = -(-n // PANEL)
    order = np.arange(n, dtype=np.int32)
    node_records = np.zeros((2 * leaf_count - 1, NODE_RECORD_SIZE), np.int32)
    scratch = np.empty((3, leaf_count * PANEL), np.float32)
    split_levels(_split_nodes, node_records, n * (6 + d / 2), values, order, node_records, scratch)
    return order, node_records


@jit_function
def fit_leaf(tables: ExactTables, weights: np.ndarray, node: int, leaf: int) -> None:
    """Fit the box of `node` to its rows with positive `weights` (all rows if that is empty)."""
    d = tables.panels.shape[1]
    panel = offset_pointer(tables.panels, leaf * d * PANEL)
    bounds = offset_pointer(tables.boxes, node * tables.boxes.shape[1] + EXACT_BOX_BOUNDS)
    for j in range(d):
        low = splat8(np.inf)
        high = splat8(-np.inf)
        for lane in range(0, PANEL, 8):
            vector = load8(panel, j * PANEL + lane)
            is_active = (load8(weights, leaf * PANEL + lane) if weights.size else splat8(1.0)) > 0.0
            error = maximum(vector, vector * -1.0) * tables.padding
            low = minimum(select_lanes(is_active, vector - error, np.inf), low)
            high = maximum(select_lanes(is_active, vector + error, -np.inf), high)
        bounds[2 * j] = reduce_min(low)
        bounds[2 * j + 1] = reduce_max(high)


@jit_inline
def merge_children(tables: ExactTables, node: int, right_child: int) -> bool:
    """Fit the box of `node` to its two children. Return whether the box changed."""
    width = tables.boxes.shape[1]
    has_changed = False
    box = offset_pointer(tables.boxes, node * width)
    right_box = offset_pointer(tables.boxes, right_child * width)
    for j in range(EXACT_BOX_BOUNDS, width, 2):
        low = box[width + j] if box[width + j] < right_box[j] else right_box[j]
        high = box[width + j + 1] if box[width + j + 1] > right_box[j + 1] else right_box[j + 1]
        has_changed |= (low != box[j]) | (high != box[j + 1])
        box[j] = low
        box[j + 1] = high
    return has_changed


@jit_kernel
def fit_boxes(
    tables: ExactTables,
    node_records: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    is_stale: np.ndarray,
    distance_op: int,
) -> None:
    """Copy `values` into the stale leaves, then refit those (see `fit_leaf`) and inner nodes."""
    d = values.shape[1]
    width = tables.boxes.shape[1]
    for node in range(len(node_records) - 1, -1, -1):
        node_record = offset_pointer(node_records, node * NODE_RECORD_SIZE)
        fields = offset_pointer(tables.nodes, 2 * node)
        leaf = np.int64(node_record[LEAF_START])
        right_child = np.int64(node_record[RIGHT_CHILD])
        if right_child:
            merge_children(tables, node, right_child)
            left_fields = offset_pointer(fields, 2)
            right_fields = offset_pointer(tables.nodes, 2 * right_child)
            fields[MIN_ROW] = (
                left_fields[MIN_ROW]
                if left_fields[MIN_ROW] < right_fields[MIN_ROW]
                else right_fields[MIN_ROW]
            )
            fields[REGION] = (
                left_fields[REGION]
                if left_fields[REGION] == right_fields[REGION]
                else MIXED_REGIONS
            )
        elif is_stale[leaf]:
            rows = offset_pointer(tables.leaves, leaf * LEAF_PITCH)
            panel = offset_pointer(tables.panels, leaf * d * PANEL)
            fields[MIN_ROW] = rows[0]
            fields[REGION] = rows[PANEL]
            for lane in range(PANEL):
                fields[MIN_ROW] = rows[lane] if rows[lane] < fields[MIN_ROW] else fields[MIN_ROW]
                for j in range(d):
                    panel[j * PANEL + lane] = offset_pointer(values, np.int64(rows[lane]) * d)[j]
            fit_leaf(tables, weights, node, leaf)
        box = offset_pointer(tables.boxes, node * width)
        total = 0.0
        for j in range(EXACT_BOX_BOUNDS, width, 2):
            half_extent = (box[j + 1] - box[j]) * 0.5
            if distance_op == LINF:
                total = half_extent if half_extent > total else total
            else:
                total += half_extent * half_extent if distance_op == L2_UNEXPANDED else half_extent
        box[EXACT_HALF_DIAGONAL] = total


def pad_order(order: np.ndarray) -> np.ndarray:
    """Reshape `order` to `(n_leaves, PANEL)`, repeating the last row as padding."""
    return np.pad(order, (0, -len(order) % PANEL), "edge").reshape(-1, PANEL)


def build_tables(
    values: np.ndarray,
    regions: np.ndarray,
    order: np.ndarray,
    node_records: np.ndarray,
    distance_op: int,
    padding: float = 0.0,
) -> ExactTables:
    """Build `MODE_LOCAL` tables with `values` as rows and queries. `regions` may be empty."""
    rows = pad_order(order)
    d = values.shape[1]
    leaves = np.full((len(rows), LEAF_PITCH), MIXED_REGIONS, np.int32)
    leaves[:, :PANEL] = rows
    if len(regions):
        leaf_regions = regions.take(rows)
        first_regions = leaf_regions[:, 0]
        has_single_region = (leaf_regions == first_regions[:, None]).all(axis=1) & (
            first_regions != NO_REGION
        )
        leaves[has_single_region, PANEL] = first_regions[has_single_region]
    panels = np.empty((len(rows), d, PANEL))
    boxes = np.zeros((len(node_records), EXACT_BOX_BOUNDS + 2 * d))
    nodes = np.empty((len(node_records), 2), np.int32)
    tables = ExactTables(
        mode=MODE_LOCAL,
        padding=padding,
        queries=values,
        query_regions=regions,
        panels=panels,
        leaves=leaves,
        boxes=boxes,
        nodes=nodes,
    )
    fit_boxes(
        tables, node_records, values, np.empty(0, np.float32), np.ones(len(rows), bool), distance_op
    )
    return tables
