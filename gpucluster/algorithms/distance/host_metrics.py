"""Metrics that are computed on the host: SciPy's other metrics, nan_euclidean and callables."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from ...backend import get_num_threads
from ...backend.matrix import Array, upcast_half
from ...backend.points import Points
from ...data.blocks import MAX_BLOCK_ELEMENTS, iter_block_ranges
from .distance_blocks import DenseBlock, DistanceBlock, DistanceSource, SymmetricSource

_STRIP_ROWS = 128
_CACHE_BLOCK_ELEMENTS = 2**15
_BOOLEAN_METRICS = {"dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"}
_SCIPY_NAMES = {
    "l1": "cityblock",
    "l2": "euclidean",
    "manhattan": "cityblock",
    "matching": "hamming",
    "sokalmichener": "rogerstanimoto",
}
HOST_METRICS = _BOOLEAN_METRICS | {
    "braycurtis",
    "canberra",
    "correlation",
    "hamming",
    "jensenshannon",
    "mahalanobis",
    "matching",
    "nan_euclidean",
    "seuclidean",
    "sokalmichener",
}


class HostDistanceFunction:
    """A metric and its options, for NumPy or CSR rows. An undefined distance is NaN."""

    def __init__(self, metric: str | Callable[..., float], options: dict[str, Any]) -> None:
        self.metric = _SCIPY_NAMES.get(metric, metric) if isinstance(metric, str) else metric
        self.is_boolean = isinstance(self.metric, str) and self.metric in _BOOLEAN_METRICS
        self.options = dict(options)
        if self.metric == "mahalanobis" and "V" in options:  # the option of scikit-learn's trees
            self.options.setdefault("VI", np.linalg.inv(self.options.pop("V")))
        # SciPy has a per-call cost for every row. For a callable, a redundant pair costs more.
        self.strip_rows = 1 if callable(metric) else _STRIP_ROWS

    def convert_rows(self, rows: Any) -> Any:
        return rows.astype(bool if self.is_boolean else np.float64)

    def check_options(self, n_features: int) -> None:
        """SciPy reads out of bounds if `VI` is too small, and NaN makes all distances undefined."""
        expected_shapes = {"VI": (n_features, n_features), "V": (n_features,), "w": (n_features,)}
        for name, shape in expected_shapes.items():
            if callable(self.metric) or self.options.get(name) is None:
                continue
            values = np.array(self.options[name], np.float64, ndmin=len(shape))
            parameter_name = f"{'VI (or V)' if name == 'VI' else name} of metric={self.metric!r}"
            if values.shape != shape:
                raise ValueError(
                    f"{parameter_name} must have the shape {shape} for {n_features} features; got "
                    f"{np.shape(self.options[name])}."
                )
            if not np.isfinite(values).all():
                raise ValueError(f"{parameter_name} contains NaN or infinity.")
            if name == "V" and values.min() <= 0:
                raise ValueError(f"{parameter_name} must be positive: drop the constant columns.")

    def estimate_options(self, rows: Any | None) -> None:
        """Estimate `V` or `VI` once; SciPy would otherwise estimate it from each block."""
        name = {"seuclidean": "V", "mahalanobis": "VI"}.get(str(self.metric))
        if name is None or name in self.options:
            return
        suggestion = (
            f"metric={self.metric!r} cannot estimate {name} from these rows: pass it instead."
        )
        if rows is None or sparse.issparse(rows):
            raise ValueError(
                f"The {name!r} parameter is required with Y or sparse rows: metric={self.metric!r} "
                "estimates it only from one dense matrix."
            )
        if len(rows) <= (1 if name == "V" else rows.shape[1]):
            raise ValueError(f"There are too few rows. {suggestion}")
        variances = rows.var(axis=0, ddof=1)
        if not variances.all():
            raise ValueError(f"A column is constant. {suggestion}")
        try:
            self.options[name] = (
                variances if name == "V" else np.linalg.inv(np.atleast_2d(np.cov(rows.T))).T.copy()
            )
        except np.linalg.LinAlgError:
            raise ValueError(f"The covariance is singular. {suggestion}") from None

    def compute_distances(self, first: Any, second: Any) -> np.ndarray:
        """For a callable metric, `first` and `second` may be any sequences of rows."""
        if callable(self.metric):
            rows = list(first)
            others = list(second)
            distances = [self.metric(x, y, **self.options) for x in rows for y in others]
            return np.array(distances, np.float64).reshape(len(rows), len(others))
        n, n_features = first.shape
        m = second.shape[0]
        if not n or not m:
            return np.empty((n, m))
        if sparse.issparse(first):
            parts = (
                first[start:stop].toarray() for start, stop in iter_block_ranges(n, n_features)
            )
            return np.vstack([self.compute_distances(part, second) for part in parts])
        if sparse.issparse(second):
            parts = (
                second[start:stop].toarray() for start, stop in iter_block_ranges(m, n_features)
            )
            return np.hstack([self.compute_distances(first, part) for part in parts])
        if self.metric == "nan_euclidean":
            return _compute_nan_euclidean(first, second, **self.options)
        return cdist(first, second, self.metric, **self.options)


class HostDistances:
    """Distances to the rows of `X`, for neighbor search.

    An undefined distance, such as the correlation with a constant row, becomes infinity.
    """

    def __init__(self, X: Points, metric: str | Callable[..., float], options: dict[str, Any]):
        self.X = X
        self.distance_function = HostDistanceFunction(metric, options)
        self.metric = self.distance_function.metric
        self.options = self.distance_function.options
        self.check_points(X)
        self.distance_function.check_options(X.n_features)
        self.rows = self._to_host_rows(X)
        self.distance_function.estimate_options(self.rows)
        self._matrix: np.ndarray | None = None

    def check_points(self, points: Points) -> None:
        if points.is_sparse and not callable(self.metric):
            raise ValueError(
                f"metric={self.metric!r} needs dense rows, but {points.name} is sparse."
            )
        if self.metric != "nan_euclidean":
            points.check_finite()
        elif bool((points.backend.xp.abs(upcast_half(points.matrix)) == np.inf).any()):
            raise ValueError(f"Input {points.name} contains infinity: drop or fill those values.")

    def make_source(self) -> DistanceSource:
        backend = self.X.backend

        def iter_blocks(
            queries: Points | None, query_indices: Array
        ) -> Iterator[tuple[int, int, DistanceBlock]]:
            host_indices = backend.to_host(query_indices)
            others = None if queries is None else self._to_host_rows(queries)
            for start, stop in iter_block_ranges(len(host_indices), self.X.n_samples):
                part = host_indices[start:stop]
                values = (
                    self._compute_symmetric_rows(part)
                    if others is None
                    else self._compute_distances(others[part], self.rows)
                )
                yield start, stop, DenseBlock(self.X, backend.to_device(values))

        if callable(self.metric):
            return iter_blocks
        return SymmetricSource(iter_blocks, self._iter_upper_blocks)

    def compute_submatrix(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the distances between two lists of row indices."""
        if self.X.n_samples**2 <= MAX_BLOCK_ELEMENTS:
            return self._compute_symmetric_rows(rows)[:, columns]
        return self._compute_distances(self.rows[rows], self.rows[columns])

    def compute_paired_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the distances of the row pairs `(first[i], second[i])`; `first` is sorted."""
        rows = self.rows
        groups = np.split(second, np.flatnonzero(np.diff(first)) + 1)
        pairs = zip(np.unique(first).tolist(), groups, strict=True)
        return np.concatenate(
            [self._compute_distances(rows[i : i + 1], rows[neighbors])[0] for i, neighbors in pairs]
        )

    def _to_host_rows(self, points: Points) -> Any:
        to_host = points.backend.to_host
        matrix = points.matrix
        if points.is_sparse:
            parts = (to_host(part) for part in (matrix.data, matrix.indices, matrix.indptr))
            return sparse.csr_matrix(tuple(parts), shape=matrix.shape, copy=True)
        return self.distance_function.convert_rows(upcast_half(to_host(matrix)))

    def _iter_upper_blocks(self) -> Iterator[tuple[int, int, DistanceBlock]]:
        """SciPy releases the GIL, so each thread computes one strip."""
        n = self.X.n_samples
        thread_count = get_num_threads()
        strips = list(iter_block_ranges(n, max(n, MAX_BLOCK_ELEMENTS / _STRIP_ROWS)))
        with ThreadPoolExecutor(thread_count) as pool:
            map_strips = pool.map if len(strips) > 2 else map
            for first in range(0, len(strips), thread_count):
                strip_batch = strips[first : first + thread_count]
                for (start, stop), values in zip(
                    strip_batch, map_strips(self._compute_upper_strip, strip_batch), strict=True
                ):
                    yield start, stop, DenseBlock(self.X, self.X.backend.to_device(values))

    def _compute_upper_strip(self, row_range: tuple[int, int]) -> np.ndarray:
        start, stop = row_range
        values = self._compute_distances(self.rows[start:stop], self.rows[start:])
        square = np.triu(values[:, : stop - start], 1)
        values[:, : stop - start] = square + square.T
        return values

    def _compute_symmetric_rows(self, query_indices: np.ndarray) -> np.ndarray:
        """The lower row index is always the first operand, so rounding preserves the symmetry."""
        n = self.X.n_samples
        rows = self.rows
        step = self.distance_function.strip_rows
        if n * n <= MAX_BLOCK_ELEMENTS:
            if self._matrix is None:
                upper = np.zeros((n, n))
                for i in range(0, n - 1, step):
                    upper[i : i + step, i + 1 :] = self._compute_distances(
                        rows[i : i + step], rows[i + 1 :]
                    )
                upper = np.triu(upper, 1)
                self._matrix = upper + upper.T
            return self._matrix[query_indices]
        values = np.zeros((len(query_indices), n))
        for start in range(0, len(query_indices), step):
            part = query_indices[start : start + step]
            strip = values[start : start + step]
            first = part[0]
            last = part[-1]
            strip[:, first + 1 :] = self._compute_distances(rows[part], rows[first + 1 :])
            lower = self._compute_distances(rows[:last], rows[part]).T
            np.copyto(strip[:, :last], lower, where=np.arange(last) < part[:, None])
        values[np.arange(len(query_indices)), query_indices] = 0
        return values

    def _compute_distances(self, first: Any, second: Any) -> np.ndarray:
        values = self.distance_function.compute_distances(first, second)
        np.maximum(values, 0.0, out=values)
        return np.fmin(values, np.inf, out=values)  # replaces NaN with infinity


def _compute_nan_euclidean(
    first: np.ndarray,
    second: np.ndarray,
    squared: bool = False,
    missing_values: float = np.nan,
    copy: bool = True,  # scikit-learn's option; the input is never modified
) -> np.ndarray:
    """Missing features count as the mean squared difference of the features in both rows."""
    if len(first) > len(second):
        return _compute_nan_euclidean(second, first, squared, missing_values).T
    if missing_values == missing_values:
        first, second = (np.where(rows == missing_values, np.nan, rows) for rows in (first, second))
    n_features = first.shape[1]
    values = np.empty((len(first), len(second)))
    step = max(_STRIP_ROWS, _CACHE_BLOCK_ELEMENTS // n_features)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(second), step):
            columns = second[start : start + step].T.copy()
            # NumPy sums a single column in a different order than several columns. One column of
            # padding keeps the results bitwise identical.
            padded = np.zeros((n_features, columns.shape[1] + 1))
            squares = padded[:, :-1]
            zeros = np.zeros_like(padded)
            for output_row, row in zip(
                values[:, start : start + step], first[:, :, None], strict=True
            ):
                np.subtract(columns, row, out=squares)
                np.fmax(np.square(padded, out=padded), zeros, out=padded)
                output_row[:] = padded.sum(axis=0)[:-1]
        values *= n_features
        values /= np.isfinite(first).astype(np.float64) @ np.isfinite(second).T.astype(np.float64)
    return values if squared else np.sqrt(values, out=values)
