"""Construction of the k-d tree: row order and node tables (cuda_kernels/neighbors/tree.cuh)."""

import functools
import math
from typing import NamedTuple

import cupy
import numpy as np

from ...local_origins import ApproxResolution, LocalOrigins, LocalRows, find_local_origins
from ...matrix import Array
from ...metric import CHEBYSHEV, MINKOWSKI, Metric
from ...packing import (
    CLAMP_LIMIT,
    L2_EXPANDED_16BIT,
    L2_UNEXPANDED,
    PackingParams,
    compute_absolute_error,
)
from ...points import Points
from ...protocols.neighbors import compute_principal_axes
from ..distance.pack import PackedRows, get_error_bounds, pack_rows
from ..launch import Kernel, get_kernel

LEAF_SIZE = 32
LEAF_HEIGHT = 5
_SORT_BLOCK_HEIGHT = 10  # nodes of up to 2**10 rows are split in shared memory
_MAX_UNPROJECTED_DIMS = 8
_MAX_PROJECTED_DIMS = 32
_MAX_AXIS_SAMPLE_ROWS = 512
_HALF_CLAMP_LIMIT = 2.0**15  # as in cuda_kernels/distance/packed.cuh
_MAX_UNRESOLVED_WIDE_ROWS = 1024  # float64 leaves would compute about as many distances


class TreeRows(NamedTuple):
    """Rows in tree order, padded to whole leaves."""

    packed: PackedRows
    projected_coords: Array
    order: Array
    regions: Array | None = None  # only with local origins


class TreeBuilder:
    """The packing and the projection that a tree shares with its queries."""

    def __init__(self, X: Points, is_local: bool = False) -> None:
        """With `is_local`, all rows are `LocalRows.points`, which have their own packing."""
        self.is_local = is_local
        self.packing = X.packing
        n_features = X.coordinates.shape[1]
        self.max_distortion = 1.0
        if X.metric.code == MINKOWSKI:  # between Chebyshev and `max_distortion` times it
            absolute_error = compute_absolute_error(
                Metric(CHEBYSHEV), self.packing.packing_scale, self.packing.dtype
            )
            self.packing = self.packing._replace(absolute_error=absolute_error)
            exponent = min(100.0, math.log2(n_features) / X.metric.p)
            self.max_distortion = 2**exponent * (1 + 2.0**-20)
        if n_features <= 4:
            self.projected_dims = max(2, n_features)
        else:
            self.projected_dims = min(_MAX_PROJECTED_DIMS, 1 << (n_features - 1).bit_length())
        self.is_projected = n_features > _MAX_UNPROJECTED_DIMS
        self.has_residual = n_features > _MAX_PROJECTED_DIMS
        self.axes: Array | None = None
        is_l2 = self.packing.distance_op in (L2_UNEXPANDED, L2_EXPANDED_16BIT)
        self.is_rotated = self.is_projected and is_l2
        # Only a rotation has rounding error. Its residual norm is the square root of a difference
        # of float64 squares.
        self.projection_error = math.sqrt(n_features + 64) * 2.0**-22 if self.is_projected else 0.0

    def get_kernel(self, name: str, float64_boxes: bool = False) -> Kernel:
        variant = {"FLOAT64_BOXES": 1} if float64_boxes else {}
        return get_kernel(
            name,
            DISTANCE_OP=self.packing.distance_op,
            PROJECTED_DIMS=self.projected_dims,
            **variant,
        )

    def get_packing(self, X: Points) -> PackingParams:
        return X.packing if self.is_local else self.packing

    def sort_rows(self, X: Points, local_rows: LocalRows | None = None) -> TreeRows:
        """`local_rows` holds `X` relative to the local origins of the tree, if it has any."""
        # Packing twice is as fast as gathering, and never holds two copies.
        order, projected_coords = self.find_order(X, local_rows)
        if self.is_projected and projected_coords is not None:
            projected_coords = projected_coords.take(order, axis=0)
        else:
            projected_coords = None
        return self.pack_in_order(X, order, local_rows, projected_coords)

    def find_order(self, X: Points, local_rows: LocalRows | None) -> tuple[Array, Array | None]:
        """Return the order, padded to whole leaves, and the unsorted projection if computed."""
        if local_rows and not local_rows.points:
            initial_order = cupy.arange(X.n_samples, dtype=np.int32)
            return self._compute_order(local_rows.coordinates, initial_order), None
        X = local_rows.points if local_rows and local_rows.points else X
        projected_coords = self._project_rows(pack_rows(X, False, self.get_packing(X)))
        if local_rows:
            initial_order = cupy.argsort(local_rows.regions).astype(np.int32)
            sort_keys = local_rows.stack_sort_keys(projected_coords)
        else:
            initial_order = cupy.arange(X.n_samples, dtype=np.int32)
            sort_keys = projected_coords
        return self._compute_order(sort_keys, initial_order), projected_coords

    def pack_in_order(
        self,
        X: Points,
        order: Array,
        local_rows: LocalRows | None,
        projected_coords: Array | None = None,
    ) -> TreeRows:
        """Pack `X` in the padded `order`. `projected_coords`, if given, are in that order."""
        regions = None
        if local_rows and local_rows.points:
            X = local_rows.points
            regions = local_rows.regions.take(order)
        packed = pack_rows(X, False, self.get_packing(X), order)
        if projected_coords is None:
            projected_coords = self._project_rows(packed)
        return TreeRows(packed, projected_coords, order, regions)

    def detect_local_origins(
        self, X: Points, order: Array, rows: PackedRows, boxes: Array
    ) -> LocalOrigins | None:
        """Return `None` if the packed `rows` of a tree with these `boxes` resolve `X[order]`."""
        _, norm_term, rounding_error, absolute_error = map(
            float, get_error_bounds(self.packing, rows, rows)
        )
        resolution = ApproxResolution(
            2 * (rounding_error + self.projection_error), 2 * absolute_error, CLAMP_LIMIT / 4
        )
        if rows.is_half:
            resolution = resolution._replace(
                clamp_limit=_HALF_CLAMP_LIMIT,
                packed_rounding_error=2 * rounding_error,
                packed_norm_term=2 * norm_term,
                max_unresolved_rows=_MAX_UNRESOLVED_WIDE_ROWS,
            )
        else:
            leaf_boxes = boxes[count_leaves(len(order)) :][: max(1, len(order) // LEAF_SIZE)]
            bound_count = 2 * self.projected_dims
            negated_widths = leaf_boxes[:, 0:bound_count:2] + leaf_boxes[:, 1:bound_count:2]
            summary = cupy.stack([negated_widths.min(axis=1).max(), rows.maxima[0]]).get().tolist()
            if resolution.can_resolve_rows(-summary[0], summary[1]):
                return None
        return find_local_origins(X, order, resolution)

    def _project_rows(self, rows: PackedRows) -> Array:
        if not self.is_projected:
            return rows.words
        if self.axes is None:
            self.axes = cupy.asarray(self._choose_axes(rows))
        projected_coords = cupy.empty((rows.n_samples, self.projected_dims), np.float32)
        thread_count = rows.n_samples * self.projected_dims // 4 + 32
        kernel = self.get_kernel("project_rows")
        kernel(thread_count, rows, self.axes, self.has_residual, projected_coords)
        return projected_coords

    def _choose_axes(self, rows: PackedRows) -> np.ndarray:
        stride = -(-rows.n_samples // _MAX_AXIS_SAMPLE_ROWS)
        sample = rows.words[::stride, : rows.n_features].get().astype(np.float64)
        axis_count = min(rows.n_features, self.projected_dims - self.has_residual)
        axes = np.zeros((rows.n_features, self.projected_dims))
        if self.is_rotated:
            axes[:, :axis_count] = compute_principal_axes(sample, axis_count)
        else:
            axes[np.argsort(-np.abs(sample).sum(axis=0))[:axis_count], np.arange(axis_count)] = 1
        return axes

    def _compute_order(self, sort_keys: Array, order: Array) -> Array:
        """Sort an initial `order` by `sort_keys`: projected coordinates or float64 columns."""
        n_samples = len(order)
        is_exact = sort_keys.dtype == np.float64
        root_height = (n_samples - 1).bit_length()
        keys_struct = (sort_keys, sort_keys.shape[1])
        level_count = root_height - _SORT_BLOCK_HEIGHT
        height = root_height
        get_sort_kernel = functools.partial(self.get_kernel, float64_boxes=is_exact)
        # With few dimensions, each sort splits a node along one axis for several levels.
        sort_count = level_count
        if self.projected_dims <= 4 and not is_exact:
            sort_count = min(level_count, self.projected_dims)
        for remaining_sorts in range(sort_count, 0, -1):
            depth = root_height - height
            splits = cupy.empty(3 << depth, np.int32)
            ranks = cupy.empty(n_samples, np.uint32)
            get_sort_kernel("choose_splits")(
                32 << depth, keys_struct, order, n_samples, height, splits
            )
            get_sort_kernel("compute_sort_ranks")(
                n_samples, keys_struct, order, n_samples, height, depth, splits, ranks
            )
            order = order.take(cupy.argsort(ranks))
            height -= -(-(height - _SORT_BLOCK_HEIGHT) // remaining_sorts)
        padded_order = cupy.empty(-(-n_samples // LEAF_SIZE) * LEAF_SIZE, np.int32)
        get_sort_kernel("sort_blocks")(
            n_samples, keys_struct, order, n_samples, padded_order, block_size=2**_SORT_BLOCK_HEIGHT
        )
        return padded_order

    def build_boxes(self, rows: TreeRows, n_samples: int) -> Array:
        leaf_count = count_leaves(n_samples)
        table = cupy.empty((2 * leaf_count, (2 * self.projected_dims + 4) & -4), np.float32)
        self.get_kernel("compute_leaf_boxes")(
            LEAF_SIZE * leaf_count,
            rows.projected_coords,
            rows.packed.errors,
            n_samples,
            leaf_count,
            table,
        )
        return _reduce_tree_levels(table, "float")


def build_exact_boxes(coordinates: Array, rows: TreeRows, n_samples: int) -> Array:
    """Build the boxes of neighbors/exact_boxes.cuh from `coordinates` in the order of `rows`."""
    n_features = coordinates.shape[1]
    leaf_count = count_leaves(n_samples)
    table = cupy.full((2 * leaf_count, 2 * n_features + 3), np.inf)
    boxes = table[leaf_count:][: len(coordinates) // LEAF_SIZE]
    by_leaf = coordinates.reshape(-1, LEAF_SIZE, n_features)
    boxes[:, :n_features] = by_leaf.min(axis=1)
    boxes[:, n_features : 2 * n_features] = -by_leaf.max(axis=1)
    boxes[:, 2 * n_features] = rows.order.reshape(-1, LEAF_SIZE).min(axis=1)
    if rows.regions is not None:
        boxes[:, 2 * n_features + 1] = rows.regions.reshape(-1, LEAF_SIZE).min(axis=1)
        boxes[:, 2 * n_features + 2] = -rows.regions.reshape(-1, LEAF_SIZE).max(axis=1)
    return _reduce_tree_levels(table, "double")


def count_leaves(n_samples: int) -> int:
    return 1 << max(0, (n_samples - 1).bit_length() - LEAF_HEIGHT)


def compute_node_ranges(values: Array) -> Array:
    """Return each node's range of int32 `values`, or of the high words of float64 `values`."""
    n_samples = len(values)
    stride = values.itemsize // 4
    leaf_count = count_leaves(n_samples)
    words = values.view(np.int32)[stride - 1 :]
    table = cupy.empty((2 * leaf_count, 2), np.int32)
    get_kernel("compute_leaf_ranges", REAL="int")(
        LEAF_SIZE * leaf_count, words, stride, n_samples, leaf_count, table
    )
    return _reduce_tree_levels(table, "int")


def _reduce_tree_levels(table: Array, c_type: str) -> Array:
    node_count = len(table) // 2
    channel_count = table.shape[1]
    while node_count > 1:
        get_kernel("reduce_tree_levels", REAL=c_type)(
            max(node_count, 32) * channel_count, table, channel_count, node_count
        )
        node_count //= 32
    return table
