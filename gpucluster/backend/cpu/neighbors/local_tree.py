"""Tree construction for rows that need local origins (see backend/local_origins.py)."""

import math

import numpy as np

from ...local_origins import ApproxResolution, LocalOrigins, LocalRows, find_local_origins
from ...packing import CLAMP_LIMIT, L2_UNEXPANDED
from ...points import Points
from ..distance.tile import PANEL
from .exact_tree import build_exact_order, pad_order
from .projection import (
    Projection,
    choose_projection,
    compute_projected_coords,
    make_empty_projection,
    pack_leaf_panels,
)
from .tree_build import (
    BOX_BOUNDS,
    EMPTY_PANELS,
    HALF_DIAGONAL,
    RIGHT_CHILD,
    SPLIT_AXIS,
    SPLIT_VALUE,
    KdTreeData,
    merge_boxes,
)


def detect_local_origins(
    X: Points, projection: Projection, tree_data: KdTreeData
) -> LocalOrigins | None:
    """Return `None` if the projected coordinates in `tree_data` resolve the rows of `X`."""
    packed_errors = (
        (projection.leaf_bounds.rounding_error, projection.leaf_bounds.norm_term)
        if projection.is_high_dimensional
        else ()
    )
    resolution = ApproxResolution(
        projection.coord_bounds.rounding_error,
        projection.coord_bounds.absolute_error,
        CLAMP_LIMIT / 4,
        *packed_errors,
    )
    # The last node is the last leaf, which may hold a single row.
    min_half_diagonal = float(tree_data.boxes[:-1, HALF_DIAGONAL].min(initial=np.inf))
    is_squared = projection.distance_op == L2_UNEXPANDED
    min_extent = 2 * (math.sqrt(min_half_diagonal) if is_squared else min_half_diagonal)
    if resolution.can_resolve_rows(
        min_extent, math.hypot(*tree_data.boxes[0, BOX_BOUNDS:].tolist())
    ):
        return None
    return find_local_origins(X, tree_data.order, resolution)


def choose_local_projection(
    X: Points, origins: LocalOrigins, rows: LocalRows, *args: int
) -> Projection:
    """`args` are passed to `choose_projection`."""
    if rows.points is None:
        return make_empty_projection(X, origins.compute_absolute_error(X))
    return choose_projection(rows.points, *args)


def build_local_tree_data(rows: LocalRows, projection: Projection) -> KdTreeData:
    """Like `build_tree_data`, but coordinates and boxes are valid only within a region."""
    if rows.points is None:
        order, node_records = build_exact_order(rows.coordinates)
        coords = np.empty((-(-len(order) // PANEL), 0, PANEL), np.float32)
        return KdTreeData(
            order=order,
            coords=coords,
            packed_panels=EMPTY_PANELS,
            node_records=node_records,
            boxes=np.zeros((len(node_records), BOX_BOUNDS), np.float32),
        )
    row_coords = compute_projected_coords(rows.points, projection)[:-1, : rows.points.n_samples].T
    order, node_records = build_exact_order(np.ascontiguousarray(rows.stack_sort_keys(row_coords)))
    coords = np.ascontiguousarray(row_coords[pad_order(order)].transpose(0, 2, 1))
    boxes = np.zeros((len(node_records), BOX_BOUNDS + 2 * projection.n_coords), np.float32)
    minima = boxes[:, BOX_BOUNDS::2]
    maxima = boxes[:, BOX_BOUNDS + 1 :: 2]
    is_leaf = node_records[:, RIGHT_CHILD] == 0
    minima[is_leaf] = coords.min(axis=2)
    maxima[is_leaf] = coords.max(axis=2)
    merge_boxes(node_records, boxes, projection.distance_op)
    parents = np.flatnonzero(~is_leaf)
    child_gaps = minima[node_records[parents, RIGHT_CHILD]] - maxima[parents + 1]
    node_records[parents, SPLIT_AXIS] = child_gaps.argmax(axis=1)
    boxes[parents, SPLIT_VALUE] = maxima[parents + 1, node_records[parents, SPLIT_AXIS]]
    packed_panels = (
        pack_leaf_panels(rows.points, order) if projection.is_high_dimensional else EMPTY_PANELS
    )
    return KdTreeData(
        order=order,
        coords=coords,
        packed_panels=packed_panels,
        node_records=node_records,
        boxes=boxes,
    )
