"""Mean shift: clusters around the modes of the density."""

import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import check_random_state

from .._sklearn_compat import Interval, validate_params
from ..algorithms.density.mean_shift import (
    Modes,
    compute_mean_kth_distance,
    find_frequent_bins,
    select_modes,
    shift_seeds,
)
from ..algorithms.neighbors.knn import find_nearest_centers
from ..algorithms.neighbors.search import NeighborSearch
from ..backend import Backend, use_backend
from ..backend.interop import convert_output, copy_for_callback, read_matrix
from ..backend.matrix import Array, CsrMatrix, Matrix, get_working_dtype
from ..backend.metric import EUCLIDEAN, Metric
from ..data.streaming import check_resident_memory
from ..dispatch import select_backend
from ..inputs import open_local_dataset
from ..workloads import (
    Workload,
    estimate_mean_shift,
    estimate_pairs,
    estimate_sampled_pairs,
    estimate_scan,
)
from ._center_estimator import CenterEstimator

_DEFAULT_QUANTILE = 0.3
_POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")


class MeanShift(ClusterMixin, CenterEstimator):
    """Mean shift with a flat kernel. The result is independent of the device and the row order.

    Each seed moves to the mean of the rows within `bandwidth` until it converges. The resulting
    modes become centers in descending order of their neighbor count, skipping any mode within
    `bandwidth` of an earlier center.

    Parameters
    ----------
    bandwidth : float, default=None
        The kernel's radius. `None` means `estimate_bandwidth(X)`, which takes longer than the rest
        of a fit with `bin_seeding`.
    seeds : array of shape (m, d), default=None
        The initial positions. `None` uses every row, or the bins if `bin_seeding` is true.
    bin_seeding : bool, default=False
        Start from `get_bin_seeds(X, bandwidth, min_bin_freq)`. If no row is within the bandwidth of
        any of those, as happens with many features, start from the first row in each bin.
    min_bin_freq : int, default=1
        The minimum number of rows in a bin that is used as a seed.
    cluster_all : bool, default=True
        If false, rows farther than `bandwidth` from every center get the label -1.
    n_jobs
        Accepted and unused: see `gpucluster.set_num_threads`.
    max_iter : int, default=300
        The maximum number of iterations for each seed, not counting the first.
    verbose : int, default=0
        1 shows progress bars.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    cluster_centers_ : array of shape (clusters, d)
        The modes, in descending order of the number of rows within `bandwidth`.
    labels_ : int64 array of shape (n,)
        The index of each row's nearest center, or -1; see `cluster_all`.
    n_iter_ : int
        The maximum iteration count over all seeds, not counting the first iteration.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> MeanShift(bandwidth=2.0).fit([[0.0], [1.0], [2.0], [8.0], [9.0]]).cluster_centers_.ravel()
    array([1. , 8.5])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **CenterEstimator._parameter_constraints,
        "bandwidth": [Interval(Real, 0, None, closed="neither"), None],
        "seeds": ["array-like", None],
        "bin_seeding": ["boolean"],
        "min_bin_freq": [_POSITIVE_INTEGER],
        "cluster_all": ["boolean"],
        "n_jobs": [Integral, None],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        *,
        bandwidth: float | None = None,
        seeds: Any = None,
        bin_seeding: bool = False,
        min_bin_freq: int = 1,
        cluster_all: bool = True,
        n_jobs: int | None = None,
        max_iter: int = 300,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.seeds = seeds
        self.bin_seeding = bin_seeding
        self.min_bin_freq = min_bin_freq
        self.cluster_all = cluster_all
        self.n_jobs = n_jobs
        self.max_iter = max_iter
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the density modes of dense `X` and assign each row to one.

        Parameters
        ----------
        X : array of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : MeanShift
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._run_fit(X, backend)
        return self

    def predict(self, X: Any) -> Any:
        """Assign each row to its nearest center, at any distance. Ties go to the lowest index.

        Parameters
        ----------
        X : array of shape (n, d)
            The input rows.

        Returns
        -------
        labels : int64 array of shape (n,)
            Row indices into `cluster_centers_`.
        """
        return self._apply_rowwise(X, self._predict_labels, np.int64)

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> Array:
        return find_nearest_centers(
            backend, _check_dense(matrix), self._read_dense_centers(backend), None
        )

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_mean_shift(X)

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_pairs("distances", X, self.cluster_centers_).add_families("neighbors")

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 40

    def _run_fit(self, X: Any, backend: Backend) -> None:
        matrix = _check_dense(self._read_input(X, backend, reset=True))
        neighbor_search = NeighborSearch(backend, matrix)
        if self.bandwidth is None:
            bandwidth = compute_mean_kth_distance(neighbor_search, _DEFAULT_QUANTILE, self.verbose)
        else:
            bandwidth = float(self.bandwidth)
        modes = self._find_modes(neighbor_search, matrix, bandwidth)
        centers = select_modes(backend, modes, bandwidth)
        centers = centers.astype(neighbor_search.points.dtype, copy=False)
        labels = find_nearest_centers(
            backend, matrix, centers, None if self.cluster_all else bandwidth
        )
        self.cluster_centers_ = convert_output(centers, backend, X)
        self.labels_ = convert_output(labels, backend, X)
        self.n_iter_ = modes.n_iter

    def _find_modes(
        self, neighbor_search: NeighborSearch, matrix: Array, bandwidth: float
    ) -> Modes:
        backend = neighbor_search.backend
        seeds = None
        first_indices = None
        if self.seeds is not None:
            seeds = _check_dense(read_matrix(self.seeds, backend, "seeds"), "seeds")
            if seeds.shape[1] != matrix.shape[1]:
                raise ValueError(f"seeds has {seeds.shape[1]} features; X has {matrix.shape[1]}.")
        elif self.bin_seeding:
            seeds, first_indices = _find_bin_seeds(
                backend, matrix, bandwidth, int(self.min_bin_freq)
            )
            if seeds is not None and not len(seeds):
                raise ValueError(
                    f"No bin of size {bandwidth:g} holds min_bin_freq={self.min_bin_freq} rows: "
                    "decrease min_bin_freq, or increase bandwidth."
                )
        arguments = bandwidth, int(self.max_iter), self.verbose
        modes = shift_seeds(neighbor_search, seeds, *arguments)
        if not len(modes.centers) and first_indices is not None:
            modes = shift_seeds(neighbor_search, matrix.take(first_indices, axis=0), *arguments)
        if not len(modes.centers):
            raise ValueError(
                f"No point was within bandwidth={bandwidth:g} of any seed: change seeds, or "
                "increase bandwidth."
            )
        return modes


def mean_shift(
    X: Any,
    *,
    bandwidth: float | None = None,
    seeds: Any = None,
    bin_seeding: bool = False,
    min_bin_freq: int = 1,
    cluster_all: bool = True,
    max_iter: int = 300,
    n_jobs: int | None = None,
    verbose: int = 0,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Run `MeanShift` and return the centers and the labels.

    Parameters
    ----------
    X : array of shape (n, d)
        The input rows.
    bandwidth, seeds, bin_seeding, min_bin_freq, cluster_all, max_iter, n_jobs, verbose, device
        As in `MeanShift`.

    Returns
    -------
    cluster_centers : array of shape (clusters, d)
        As `cluster_centers_` in `MeanShift`.
    labels : int64 array of shape (n,)
        As `labels_` in `MeanShift`.
    """
    model = MeanShift(
        bandwidth=bandwidth,
        seeds=seeds,
        bin_seeding=bin_seeding,
        min_bin_freq=min_bin_freq,
        cluster_all=cluster_all,
        n_jobs=n_jobs,
        max_iter=max_iter,
        verbose=verbose,
        device=device,
    ).fit(X)
    return model.cluster_centers_, model.labels_


@validate_params(
    {
        "quantile": [Interval(Real, 0, 1, closed="both")],
        "n_samples": [_POSITIVE_INTEGER, None],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
    },
    prefer_skip_nested_validation=True,
)
def estimate_bandwidth(
    X: Any,
    *,
    quantile: float = _DEFAULT_QUANTILE,
    n_samples: int | None = None,
    random_state: Any = 0,
    n_jobs: int | None = None,
    verbose: int = 0,
    device: str | None = None,
) -> float:
    """Compute the mean radius around a row that contains the fraction `quantile` of all rows.

    The result is exact, and memory use is linear in the number of rows.

    Parameters
    ----------
    X : array of shape (n, d)
        The input rows.
    quantile : float in [0, 1], default=0.3
        The fraction of the rows that each radius must contain.
    n_samples : int, default=None
        Use only this many randomly sampled rows, the same ones that scikit-learn samples. `None`
        uses all rows.
    random_state : int, RandomState or None, default=0
        Seeds the sampling.
    n_jobs, verbose, device
        As in `MeanShift`.

    Returns
    -------
    bandwidth : float
        A value for the `bandwidth` of `MeanShift`.
    """
    workload = estimate_sampled_pairs("neighbors", X, n_samples).add_families("labels")
    backend = select_backend(device, workload)
    with use_backend(backend):
        if n_samples is None:
            check_resident_memory(X, backend, 0, "estimate_bandwidth")
            matrix = _check_dense(read_matrix(X, backend))
        else:
            data = open_local_dataset(X, backend, Metric(EUCLIDEAN))
            _check_dense(data.reference_points.matrix)  # also validates unsampled rows
            permutation = check_random_state(random_state).permutation(data.n_samples)
            sample_indices = permutation[:n_samples]
            matrix = data.take_rows(backend.to_device(sample_indices)).matrix
        bandwidth = compute_mean_kth_distance(
            NeighborSearch(backend, matrix), float(quantile), verbose
        )
        return np.float64(bandwidth)


def get_bin_seeds(
    X: Any, bin_size: float, min_bin_freq: int = 1, *, device: str | None = None
) -> Any:
    """Round the rows to a grid, and return the grid points with at least `min_bin_freq` rows.

    Parameters
    ----------
    X : array of shape (n, d)
        The input rows.
    bin_size : float
        The spacing of the grid.
    min_bin_freq : int, default=1
        The minimum number of rows that round to a returned grid point.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Returns
    -------
    seeds : array of shape (m, d)
        The grid points, ordered by their first row. If `bin_size` is 0, or each row gives its own
        seed, the rows themselves are returned.
    """
    if not (isinstance(bin_size, Real) and 0 <= float(bin_size) < math.inf):
        raise ValueError(f"bin_size must be a finite number of at least 0; got {bin_size!r}.")
    if not isinstance(min_bin_freq, Real):
        raise ValueError(f"min_bin_freq must be a number; got {min_bin_freq!r}.")
    backend = select_backend(device, estimate_scan("labels", X))
    with use_backend(backend):
        check_resident_memory(X, backend, 0, "get_bin_seeds")
        matrix = _check_dense(read_matrix(X, backend))
        NeighborSearch(backend, matrix, merge_duplicates=False)  # validates the values
        seeds = _find_bin_seeds(backend, matrix, float(bin_size), math.ceil(min_bin_freq))[0]
        if seeds is None:
            return X if isinstance(X, np.ndarray) else copy_for_callback(matrix, backend, X)
        return convert_output(seeds.astype(get_working_dtype(matrix.dtype), copy=False), backend, X)


def _find_bin_seeds(
    backend: Backend, matrix: Array, bin_size: float, min_count: int
) -> tuple[Array, Array] | tuple[None, None]:
    """Return `find_frequent_bins`, or `(None, None)` if there are as many bins as rows."""
    if bin_size:
        seeds, first_indices = find_frequent_bins(backend, matrix, bin_size, min_count)
        if len(seeds) < len(matrix):
            return seeds, first_indices
        message = f"Binning data failed: with bin_size={bin_size:g}, each row has its own bin."
        warnings.warn(message, stacklevel=3)
    return None, None


def _check_dense(matrix: Matrix, name: str = "X") -> Array:
    if isinstance(matrix, CsrMatrix):
        raise TypeError(f"Mean shift needs dense rows, but {name} is sparse: use {name}.toarray().")
    return matrix
