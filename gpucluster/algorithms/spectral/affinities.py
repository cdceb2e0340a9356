"""Affinities: sparse graphs, and dense matrices that are computed in strips of columns."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import (
    Array,
    CsrMatrix,
    Matrix,
    lengths_to_indptr,
    scale_rows,
    take_dense_rows,
    take_rows,
    upcast_half,
)
from ...backend.metric import COSINE, EUCLIDEAN, Metric, parse_metric
from ...backend.packing import L2_UNEXPANDED, PackingParams
from ...backend.points import Points
from ...backend.protocols.spectral import (
    COLUMN_ALIGNMENT,
    RBF_CUTOFF,
    get_padded_width,
    pad_to_block,
)
from ...data.blocks import MAX_BLOCK_ELEMENTS
from ..distance.pairwise import compute_distance_matrix
from ..neighbors.knn import find_nearest_rows
from ..neighbors.search import NeighborSearch
from .graphs import CooEntries, build_symmetric_graph

KERNELS = frozenset(
    {
        "additive_chi2",
        "chi2",
        "cosine",
        "laplacian",
        "linear",
        "poly",
        "polynomial",
        "rbf",
        "sigmoid",
    }
)

_MIN_WEIGHT = 2.0 ** -RBF_CUTOFF[np.dtype(np.float64)]
_MAX_WEIGHT = 2.0**950
_ROUNDING_TOLERANCE = 1e-12  # relative to the maximum affinity
_SYMMETRY_TOLERANCE = 1e-5  # relative to each affinity
_BYTES_PER_EDGE = 120  # at the peak of the multigrid setup
_MAX_TILE_MAGNITUDES = {np.dtype(np.float32): 2.0**7, np.dtype(np.float64): 2.0**20}
"""Up to these magnitudes, rounding the coordinates adds about as much error as the kernel."""

ColumnFunction = Callable[[Array], Array]
"""Returns the given columns of a symmetric matrix as a new C-ordered float64 array."""


class Kernel(NamedTuple):
    name: str
    gamma: float
    degree: float
    coef0: float


class DenseAffinity:
    """`rbf` holds the rows and gamma of a Gaussian kernel, which the backend applies in tiles."""

    def __init__(
        self,
        backend: Backend,
        n_samples: int,
        columns: ColumnFunction,
        rbf: tuple[Points, float] | None = None,
        is_precomputed: bool = False,
    ) -> None:
        self.backend = backend
        self.n_samples = n_samples
        self.compute_columns = columns
        self.rbf = rbf
        self.is_precomputed = is_precomputed

    def compute_matrix(self) -> Array:
        """Return the full matrix, including its diagonal."""
        xp = self.backend.xp
        n_samples = self.n_samples
        self.backend.check_available_memory(
            8 * n_samples * n_samples, f"A matrix of {n_samples:,} x {n_samples:,} affinities"
        )
        out = xp.empty((n_samples, n_samples))
        for start, stop, column_indices in self._iter_column_ranges(increase_width=False):
            out[:, start:stop] = self.compute_columns(column_indices)[:, : stop - start]
        return out

    def iter_strips(self, increase_width: bool = False) -> Iterator[tuple[int, Array]]:
        """Yield each strip's first column index and its validated weights, with a zero diagonal."""
        xp = self.backend.xp
        for start, stop, column_indices in self._iter_column_ranges(increase_width):
            strip = self.compute_columns(column_indices)
            strip[:, stop - start :] = 0
            strip[xp.arange(start, stop), xp.arange(stop - start)] = 0
            _check_weights(strip)
            strip *= strip >= _MIN_WEIGHT
            yield start, strip

    def make_rbf_points(self, dtype: type) -> Points | None:
        """Return the rows for `multiply_rbf_kernel`, or `None` if `dtype` is too imprecise."""
        if self.rbf is None:
            return None
        X, gamma = self.rbf
        backend = self.backend
        packing_dtype = np.dtype(dtype)
        with np.errstate(all="ignore"):
            rows = upcast_half(X.matrix) - backend.to_device(X.center_and_spread[0])
            rows *= math.sqrt(gamma) / math.sqrt(math.log(2))
        max_abs = backend.primitives.compute_magnitude_range(rows)[0]
        if not max_abs <= _MAX_TILE_MAGNITUDES[packing_dtype]:
            return None
        packing = PackingParams(
            backend.xp.zeros(X.n_features), 1.0, L2_UNEXPANDED, packing_dtype, 0.0
        )
        return Points(backend, rows, X.metric).with_packing(packing)

    def _iter_column_ranges(self, increase_width: bool) -> Iterator[tuple[int, int, Array]]:
        """Yield `(start, stop, column_indices)`; the last index repeats as padding."""
        xp = self.backend.xp
        start = 0
        max_width = get_padded_width(1 + MAX_BLOCK_ELEMENTS // (4 * self.n_samples))
        while start < self.n_samples:
            width = min(max_width, start + COLUMN_ALIGNMENT) if increase_width else max_width
            stop = min(self.n_samples, start + width)
            column_indices = xp.arange(start, start + get_padded_width(stop - start))
            yield start, stop, xp.minimum(column_indices, stop - 1)
            start = stop


def _check_weights(weights: Array) -> None:
    min_weight = float(weights.min())
    max_weight = float(weights.max())
    if not math.isfinite(max_weight - min_weight):
        raise ValueError("The affinities contain NaN or infinity.")
    if max_weight > _MAX_WEIGHT:
        raise ValueError(
            f"The affinities reach {max_weight:g}, so their sums could overflow: scale them down."
        )
    if min_weight < -_ROUNDING_TOLERANCE * max_weight:
        raise ValueError(
            f"Negative values in data: the affinities contain {min_weight:g}, but spectral "
            "clustering needs similarities of at least 0. Use a kernel such as 'rbf', or shift or "
            "clip them."
        )


def _warn_if_asymmetric(xp: Any, means: Array, differences: Array) -> bool:
    tolerance = _SYMMETRY_TOLERANCE * xp.abs(means) + _ROUNDING_TOLERANCE * means.max()
    if is_asymmetric := bool((xp.abs(differences) > tolerance).any()):
        message = "Array is not symmetric: using the mean of X[i, j] and X[j, i]."
        warnings.warn(message, stacklevel=2)
    return is_asymmetric


def build_precomputed_affinity(backend: Backend, matrix: Matrix) -> CsrMatrix | DenseAffinity:
    """Build the affinity from the user's square `matrix`."""
    xp = backend.xp
    n_samples = matrix.shape[0]
    if isinstance(matrix, CsrMatrix):
        rows, columns, weights = CooEntries.from_csr(xp, matrix)
        entries = CooEntries(rows, columns, weights.astype(np.float64) / 2).apply_mask(
            xp, rows != columns
        )
        graph = build_symmetric_graph(backend, entries, n_samples)
        if not len(graph.data):
            return graph
        _check_weights(2 * entries.weights)
        signs = xp.where(entries.rows < entries.columns, 2.0, -2.0)
        differences = build_symmetric_graph(
            backend, entries._replace(weights=entries.weights * signs), n_samples
        )
        _warn_if_asymmetric(xp, graph.data, differences.data)
        entries = CooEntries.from_csr(xp, graph)
        return backend.spectral.coo_to_csr(
            *entries.apply_mask(xp, entries.weights >= _MIN_WEIGHT), (n_samples, n_samples)
        )
    warned = False

    def compute_columns(column_indices: Array) -> Array:
        nonlocal warned
        means = upcast_half(matrix.take(column_indices, axis=1)).astype(np.float64, copy=False)
        differences = means - upcast_half(matrix.take(column_indices, axis=0)).T
        means -= differences / 2
        warned = warned or _warn_if_asymmetric(xp, means, differences)
        return means

    return DenseAffinity(backend, n_samples, compute_columns, is_precomputed=True)


def build_knn_affinity(backend: Backend, matrix: Matrix, k: int, precomputed: bool) -> CsrMatrix:
    """The weight is 1 for mutual `k`-nearest neighbors and 0.5 for one-sided ones.

    The result includes the diagonal.
    """
    xp = backend.xp
    n_samples = matrix.shape[0]
    if k > n_samples:
        raise ValueError(
            f"Expected n_neighbors <= n_samples, but n_neighbors={k} and n_samples={n_samples}."
        )
    backend.check_available_memory(
        _BYTES_PER_EDGE * n_samples * k, f"A graph of {n_samples:,} x {k:,} neighbors"
    )
    if precomputed:
        neighbor_search = NeighborSearch.for_precomputed_queries(backend, n_samples)
        neighbors = neighbor_search.brute_force_index.find_k_nearest(
            k, neighbor_search.validate_operand(matrix)
        )[0]
        if int(neighbors.min()) < 0:
            raise ValueError(
                f"{k} neighbors per sample are required, but a row of X has fewer distances: "
                "lower n_neighbors, or store more distances per row."
            )
    else:
        neighbors = find_nearest_rows(backend, matrix, matrix, k)[1]
    query_indices = (xp.arange(n_samples * k) // k).astype(np.int32)
    return build_symmetric_graph(
        backend,
        CooEntries(query_indices, neighbors.reshape(-1), xp.full(n_samples * k, 0.5)),
        n_samples,
    )


def remove_diagonal(xp: Any, matrix: CsrMatrix) -> CsrMatrix:
    entries = CooEntries.from_csr(xp, matrix)
    is_off_diagonal = entries.rows != entries.columns
    kept = xp.flatnonzero(is_off_diagonal)
    offsets = lengths_to_indptr(xp, is_off_diagonal).take(matrix.indptr)
    return CsrMatrix(matrix.data.take(kept), matrix.indices.take(kept), offsets, matrix.shape)


def build_kernel_affinity(backend: Backend, matrix: Matrix, kernel: Kernel) -> DenseAffinity:
    """The kernel is computed in float64 for any input dtype."""
    xp = backend.xp
    name, gamma, degree, coef0 = kernel
    X = Points(backend, matrix, Metric(COSINE if name == "cosine" else EUCLIDEAN))
    X.check_finite()
    rows = scale_rows(xp, matrix, X.inverse_norms if name == "cosine" else 1.0)
    if name in ("rbf", "laplacian"):
        compute_base_columns = _make_distance_columns(
            backend, rows, "sqeuclidean" if name == "rbf" else "manhattan"
        )
    elif name.endswith("chi2"):
        compute_base_columns = _make_chi2_columns(xp, rows)
    else:
        compute_base_columns = _make_dot_product_columns(backend, rows)

    def compute_columns(column_indices: Array) -> Array:
        with np.errstate(all="ignore"):
            values = compute_base_columns(column_indices)
            if name in ("rbf", "laplacian", "chi2"):
                values *= -gamma
                return xp.exp(values, out=values)
            if name in ("poly", "polynomial"):
                return xp.power(gamma * values + coef0, degree)
            if name == "sigmoid":
                return xp.tanh(gamma * values + coef0)
            return -values if name == "additive_chi2" else values

    rbf = (X, gamma) if name == "rbf" and not X.is_sparse else None
    return DenseAffinity(backend, X.n_samples, compute_columns, rbf)


def _make_distance_columns(backend: Backend, rows: Matrix, metric: str) -> ColumnFunction:
    native_metric = parse_metric(metric)
    return lambda column_indices: compute_distance_matrix(
        backend, rows, take_rows(backend.xp, rows, column_indices), native_metric
    )[0]


def _make_dot_product_columns(backend: Backend, rows: Matrix) -> ColumnFunction:
    xp = backend.xp
    if isinstance(rows, CsrMatrix):
        step = get_padded_width(1 + MAX_BLOCK_ELEMENTS // rows.shape[1])

        def multiply_columns(column_indices: Array) -> Array:
            return backend.spectral.multiply_sparse(
                rows, take_dense_rows(xp, rows, column_indices).T.copy(), 1.0
            )

        return lambda column_indices: xp.concatenate(
            [
                multiply_columns(column_indices[start : start + step])
                for start in range(0, len(column_indices), step)
            ],
            axis=1,
        )
    padded = pad_to_block(xp, rows)
    return lambda column_indices: backend.spectral.multiply_blocks(
        [padded], padded.take(column_indices, axis=0).T.copy()
    )


def _make_chi2_columns(xp: Any, rows: Matrix) -> ColumnFunction:
    if isinstance(rows, CsrMatrix):
        raise ValueError("The chi2 kernels need dense rows, but X is sparse.")
    if float(rows.min()) < 0:
        raise ValueError("X contains negative values, which the chi2 kernels do not allow.")
    features = rows.T.copy()

    def compute_columns(column_indices: Array) -> Array:
        total = xp.zeros((len(rows), len(column_indices)))
        for j in range(len(features)):
            x = features[j][:, None]
            y = features[j].take(column_indices)
            sums = x + y
            differences = x - y
            total += differences * differences / xp.where(sums > 0, sums, 1.0)
        return total

    return compute_columns


def compute_callable_affinity(
    backend: Backend, rows: Any, function: Callable[..., float], options: dict[str, Any]
) -> Array:
    """Return the matrix of a symmetric `function` of two host rows."""
    n_samples = rows.shape[0]
    backend.check_available_memory(
        16 * n_samples * n_samples, f"A matrix of {n_samples:,} x {n_samples:,} affinities"
    )
    out = np.empty((n_samples, n_samples))
    row_list = list(rows)
    for i, row in enumerate(row_list):
        out[i, i:] = out[i:, i] = np.ravel(
            [function(row, other, **options) for other in row_list[i:]]
        )
    return backend.to_device(out)
