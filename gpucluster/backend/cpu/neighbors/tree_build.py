"""Construction of a k-d tree over projected coordinates, with one panel per leaf.

Each node splits its leaves in half at the median of the coordinate with the largest variance. Nodes
are numbered in preorder, so the left child of `node` is `node + 1`.
"""

from typing import Any, NamedTuple

import numpy as np

from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import (
    allocate_on_stack,
    cast_pointer,
    compress_store,
    count_bits,
    fma,
    load_vector,
    movemask,
    offset_pointer,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat_scalar,
    store_vector,
)
from ...jit.threads import ParallelFor, allocate_aligned
from ...jit.vector import LANES, Pointer, maximum, minimum
from ...packing import L2_UNEXPANDED, LINF
from ...points import Points
from ..distance.tile import PANEL
from .projection import Projection, compute_projected_coords, pack_leaf_panels
from .selection import select_kth

LEAF_START, LEAF_STOP, RIGHT_CHILD, SPLIT_AXIS, NODE_RECORD_SIZE = range(5)
"""Node record layout: the range of leaves, the right child (0 for a leaf), the split axis."""

SPLIT_VALUE, HALF_DIAGONAL, BOX_BOUNDS = range(3)
"""Box layout: split value, `distance_op` of the half diagonal, each coordinate's min and max."""

_MIN_SUBTREE_LEAVES = 512  # subtrees of at least this size are built in one task, while cached
EMPTY_PANELS = np.empty((0, 0, 0), np.float32)


class KdTreeData(NamedTuple):
    """The arrays of a k-d tree, with the rows in tree order."""

    order: np.ndarray
    coords: np.ndarray  # (n_leaves, n_coords, PANEL); padded by repeating the last row
    packed_panels: np.ndarray  # from `pack_leaf_panels`, or empty
    node_records: np.ndarray
    boxes: np.ndarray


@jit_inline
def _select_split_axis(columns: Pointer, n_coords: int, pitch: int, count: int) -> int:
    """Return the axis with the largest variance in a sample of up to 8 vectors of rows."""
    n_vectors = count // LANES if count < 8 * LANES else 8
    step = (count - LANES) // (n_vectors - 1)
    axis = 0
    max_variance = np.float32(-1)
    for j in range(n_coords):
        column = offset_pointer(columns, j * pitch)
        sums = squares = splat_scalar(np.float32(0))
        for sample_index in range(n_vectors):
            difference = load_vector(column, sample_index * step) - column[0]
            sums = sums + difference
            squares = fma(difference, difference, squares)
        total = reduce_sum(sums)
        variance = reduce_sum(squares) * np.float32(n_vectors * LANES) - total * total
        axis, max_variance = (j, variance) if variance > max_variance else (axis, max_variance)
    return axis


@jit_inline
def _mask_left_rows(
    column: Pointer, count: int, n_left: int, split_value: float, masks: Pointer
) -> None:
    """Set `masks` for the `n_left` smallest values; ties at `split_value` fill the remainder."""
    for i in range(count // LANES):
        mask = movemask(load_vector(column, i * LANES) < split_value)
        masks[i] = mask
        n_left -= count_bits(mask)
    i = 0
    while n_left:
        ties = movemask(load_vector(column, i * LANES) == split_value)
        while count_bits(ties) > n_left:
            ties &= ties - 1
        masks[i] |= ties
        n_left -= count_bits(ties)
        i += 1


@jit_function
def _partition_column(column: Pointer, count: int, masks: Pointer, workspace: Pointer) -> None:
    n_left = n_right = np.int64(0)
    for i in range(count // LANES):
        vector = load_vector(column, i * LANES)
        mask = np.int64(masks[i])
        n_left = compress_store(column, n_left, vector, mask)
        n_right = compress_store(workspace, n_right, vector, ~mask)
    for i in range(0, n_right, LANES):
        store_vector(column, n_left + i, load_vector(workspace, i))


@jit_inline
def _fill_leaf(
    columns: Pointer, n_coords: int, pitch: int, count: int, panel: Pointer, box: Pointer
) -> None:
    for j in range(n_coords):
        column = offset_pointer(columns, j * pitch)
        for lane in range(count, PANEL):
            column[lane] = column[count - 1]
        low = load_vector(column, 0)
        high = load_vector(column, LANES)
        store_vector(panel, j * PANEL, low)
        store_vector(panel, j * PANEL + LANES, high)
        box[BOX_BOUNDS + 2 * j] = reduce_min(minimum(low, high))
        box[BOX_BOUNDS + 2 * j + 1] = reduce_max(maximum(low, high))


@jit_inline
def _init_node_record(node_record: Pointer, first: int, stop: int) -> None:
    node_record[LEAF_START] = first
    node_record[LEAF_STOP] = stop
    node_record[RIGHT_CHILD] = 0


@jit_inline
def count_nodes(node_record: Pointer, is_recursive: bool) -> int:
    """Return the node count of the subtree at `node_record` if `is_recursive`, otherwise 1."""
    return 2 * (node_record[LEAF_STOP] - node_record[LEAF_START]) - 1 if is_recursive else 1


@jit_inline
def split_node_record(node_record: Pointer, node: int) -> int:
    """Write the records of the children of `node`, and return the left child's leaf count."""
    first = np.int64(node_record[LEAF_START])
    stop = np.int64(node_record[LEAF_STOP])
    n_left_leaves = (stop - first) >> 1
    node_record[RIGHT_CHILD] = node + 2 * n_left_leaves
    _init_node_record(offset_pointer(node_record, NODE_RECORD_SIZE), first, first + n_left_leaves)
    _init_node_record(
        offset_pointer(node_record, 2 * n_left_leaves * NODE_RECORD_SIZE),
        first + n_left_leaves,
        stop,
    )
    return int(n_left_leaves)


def split_levels(
    split_nodes: Any, node_records: np.ndarray, level_nanoseconds: float, *args: Any
) -> None:
    """Call `split_nodes(work_range, roots, is_recursive, *args)` until the tree is complete."""
    n_leaves = (len(node_records) + 1) // 2
    node_records[0] = (0, n_leaves, 0, 0)
    roots = np.zeros(1, np.int32)
    while True:
        is_recursive = n_leaves < 2 * _MIN_SUBTREE_LEAVES * len(roots)
        parallel_for = ParallelFor(
            len(roots), level_nanoseconds / len(roots) * (12 if is_recursive else 1)
        )
        parallel_for.run_kernel(split_nodes, roots, is_recursive, *args)
        if is_recursive:
            return
        roots = np.stack([roots + 1, node_records[roots, RIGHT_CHILD]], axis=1).ravel()


@jit_kernel
def _split_nodes(
    work_range: WorkRange,
    roots: np.ndarray,
    is_recursive: bool,
    columns: np.ndarray,
    workspace: np.ndarray,
    tree_data: KdTreeData,
) -> None:
    """Split each of `roots` once, or down to its leaves if `is_recursive`."""
    if dispatch_parallel(work_range):
        return
    n = tree_data.order.size
    n_coords = tree_data.coords.shape[1]
    pitch = columns.shape[1]
    for item in range(work_range.start, work_range.stop):
        root = np.int64(offset_pointer(roots, item)[0])
        node_record = offset_pointer(tree_data.node_records, root * NODE_RECORD_SIZE)
        lower = offset_pointer(workspace, node_record[LEAF_START] * PANEL)
        higher = offset_pointer(workspace, pitch + node_record[LEAF_START] * PANEL)
        for node in range(root, root + count_nodes(node_record, is_recursive)):
            node_record = offset_pointer(tree_data.node_records, node * NODE_RECORD_SIZE)
            box = offset_pointer(tree_data.boxes, node * tree_data.boxes.shape[1])
            first = np.int64(node_record[LEAF_START])
            stop = np.int64(node_record[LEAF_STOP])
            rows = offset_pointer(columns, first * PANEL)
            count = (stop - first) * PANEL
            n_valid_rows = count if stop * PANEL < n else n - first * PANEL
            if count == PANEL:
                _fill_leaf(
                    rows,
                    n_coords,
                    pitch,
                    n_valid_rows,
                    offset_pointer(tree_data.coords, first * n_coords * PANEL),
                    box,
                )
                continue
            n_left_leaves = split_node_record(node_record, node)
            axis = _select_split_axis(rows, n_coords, pitch, n_valid_rows)
            split_value = select_kth(
                offset_pointer(rows, axis * pitch), count, n_left_leaves * PANEL, lower, higher
            )
            masks = cast_pointer(higher, np.int32)
            _mask_left_rows(
                offset_pointer(rows, axis * pitch), count, n_left_leaves * PANEL, split_value, masks
            )
            for j in range(n_coords + 1):
                column = cast_pointer(offset_pointer(rows, j * pitch), np.int32)
                _partition_column(column, count, masks, cast_pointer(lower, np.int32))
            node_record[SPLIT_AXIS] = axis
            box[SPLIT_VALUE] = split_value


@jit_kernel
def merge_boxes(node_records: np.ndarray, boxes: np.ndarray, distance_op: int) -> None:
    width = boxes.shape[1]
    for node in range(len(node_records) - 1, -1, -1):
        box = offset_pointer(boxes, node * width)
        right_child = offset_pointer(node_records, node * NODE_RECORD_SIZE)[RIGHT_CHILD]
        left_box = offset_pointer(box, width)
        right_box = offset_pointer(boxes, right_child * width)
        half_diagonal = 0.0
        for j in range(BOX_BOUNDS, width, 2):
            if right_child:
                box[j] = left_box[j] if left_box[j] < right_box[j] else right_box[j]
                box[j + 1] = (
                    left_box[j + 1] if left_box[j + 1] > right_box[j + 1] else right_box[j + 1]
                )
            half_extent = (box[j + 1] - box[j]) * 0.5
            if distance_op == LINF:
                half_diagonal = half_extent if half_extent > half_diagonal else half_diagonal
            else:
                half_diagonal += (
                    half_extent * half_extent if distance_op == L2_UNEXPANDED else half_extent
                )
        box[HALF_DIAGONAL] = half_diagonal


def build_tree_data(X: Points, projection: Projection) -> KdTreeData:
    columns = compute_projected_coords(X, projection)
    n_leaves = columns.shape[1] // PANEL
    n_coords = projection.n_coords
    coords = allocate_aligned(n_leaves * n_coords * PANEL, np.float32).reshape(
        n_leaves, n_coords, PANEL
    )
    node_records = np.empty((2 * n_leaves - 1, NODE_RECORD_SIZE), np.int32)
    boxes = np.empty((len(node_records), BOX_BOUNDS + 2 * n_coords), np.float32)
    tree_data = KdTreeData(
        order=columns[-1, : X.n_samples].view(np.int32),
        coords=coords,
        packed_panels=EMPTY_PANELS,
        node_records=node_records,
        boxes=boxes,
    )
    workspace = allocate_aligned(2 * columns.shape[1], np.float32)
    split_levels(
        _split_nodes, node_records, X.n_samples * (n_coords + 3) / 8, columns, workspace, tree_data
    )
    merge_boxes(node_records, boxes, projection.distance_op)
    order = tree_data.order.copy()
    packed_panels = pack_leaf_panels(X, order) if projection.is_high_dimensional else EMPTY_PANELS
    return tree_data._replace(order=order, packed_panels=packed_panels)


@jit_kernel
def _fill_ranges(node_records: np.ndarray, values: np.ndarray, ranges: np.ndarray) -> None:
    n = values.size
    padded_leaf = allocate_on_stack(np.int32)
    for node in range(len(node_records) - 1, -1, -1):
        node_record = offset_pointer(node_records, node * NODE_RECORD_SIZE)
        out = offset_pointer(ranges, 2 * node)
        if node_record[RIGHT_CHILD]:
            right_range = offset_pointer(ranges, 2 * node_record[RIGHT_CHILD])
            out[0] = out[2] if out[2] < right_range[0] else right_range[0]
            out[1] = out[3] if out[3] > right_range[1] else right_range[1]
            continue
        leaf = offset_pointer(values, node_record[LEAF_START] * PANEL)
        count = n - node_record[LEAF_START] * PANEL
        if count < PANEL:
            for lane in range(PANEL):
                padded_leaf[lane] = leaf[lane if lane < count else 0]
            leaf = padded_leaf
        low = load_vector(leaf, 0)
        high = load_vector(leaf, LANES)
        out[0] = reduce_min(minimum(low, high))
        out[1] = reduce_max(maximum(low, high))


def compute_node_ranges(tree_data: KdTreeData, values: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum of each node's int32 `values`, with shape `(n_nodes, 2)`."""
    ranges = np.empty((len(tree_data.node_records), 2), np.int32)
    _fill_ranges(tree_data.node_records, values, ranges)
    return ranges


def copy_with_padding(values: np.ndarray, dtype: type) -> np.ndarray:
    """Return a copy followed by `PANEL` zeros, so that kernels can read whole leaves."""
    out: np.ndarray = np.empty(len(values) + PANEL, dtype)
    out[: len(values)] = values
    out[len(values) :] = 0
    return out[: len(values)]
