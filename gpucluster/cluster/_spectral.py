"""Spectral clustering: graph partitioning by normalized cuts."""

import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._sklearn_compat import Interval, StrOptions
from ..algorithms.progress import track_progress
from ..algorithms.spectral.affinities import (
    KERNELS,
    DenseAffinity,
    Kernel,
    build_kernel_affinity,
    build_knn_affinity,
    build_precomputed_affinity,
    compute_callable_affinity,
    remove_diagonal,
)
from ..algorithms.spectral.assign_labels import assign_labels_cluster_qr, assign_labels_discretize
from ..algorithms.spectral.embedding import compute_embedding
from ..algorithms.spectral.laplacians import MAX_SOLVER_STEPS
from ..algorithms.spectral.lobpcg import ConvergenceCriteria
from ..algorithms.spectral.serial_blas import use_serial_blas
from ..backend import Backend
from ..backend.interop import convert_output, copy_for_callback, is_sparse, read_matrix
from ..backend.matrix import Array, CsrMatrix, Matrix, scale_rows
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..state.codecs import SPECTRAL_CODEC
from ..workloads import (
    Workload,
    combine_workloads,
    estimate_distance_matrix,
    estimate_pairs,
    estimate_search,
    estimate_solver,
)
from ._base import DeviceEstimator
from ._base_kmeans import POSITIVE_INTEGER
from ._kmeans import KMeans

_PRECOMPUTED_AFFINITIES = "precomputed", "precomputed_nearest_neighbors"
_AUTO_TOLERANCE = 1e-4
_NON_NEGATIVE = Interval(Real, 0, None, closed="left")


class SpectralClustering(ClusterMixin, DeviceEstimator):
    """Normalized cuts: clusters of any shape, from the lowest eigenvectors of a graph's Laplacian.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    eigen_solver, n_jobs
        Accepted and unused: there is only one solver. `gpucluster.set_num_threads` sets the thread
        count.
    n_components : int, default=None
        The number of eigenvectors. `None` means `n_clusters`. "discretize" and "cluster_qr" produce
        one cluster for each eigenvector.
    random_state : int, RandomState or None, default=None
        An integer gives the same result on one device for any number of threads.
    n_init : int, default=10
        The number of k-means initializations.
    gamma : float, default=1.0
        The coefficient of "rbf", "laplacian", "chi2", "poly" and "sigmoid".
    affinity : str or callable, default="rbf"
        "nearest_neighbors" connects each row to its nearest neighbors, and scales to large data.
        "rbf", "laplacian", "chi2", "cosine", "linear", "poly" or "polynomial" and "sigmoid" are
        evaluated for all pairs, as is a symmetric function of two rows, which runs on the host.
        With "precomputed", `X` holds the affinities, dense or sparse. With
        "precomputed_nearest_neighbors" it holds distances. Affinities must be non-negative, which
        excludes "additive_chi2". The diagonal is ignored.
    n_neighbors : int, default=10
        The number of neighbors of each row in the neighbor graph, including the row itself.
    eigen_tol : float or "auto", default="auto"
        The approximate angular error allowed in an eigenvector. "auto" is 1e-4, and 0 requests the
        full precision of float64.
    assign_labels : {"kmeans", "discretize", "cluster_qr"}, default="kmeans"
        The method that converts the spectral embedding to labels.
    degree : float, default=3
        The exponent of "poly".
    coef0 : float, default=1
        The constant term of "poly" and "sigmoid".
    kernel_params : dict, default=None
        Keyword arguments of a callable `affinity`.
    verbose : int, default=False
        1 shows progress bars.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    labels_ : integer array of shape (n,)
        The cluster index of each row.
    affinity_matrix_ : array or sparse matrix of shape (n, n)
        The pairwise affinities. For a named kernel, it is built on first access from a copy of the
        rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> SpectralClustering(2, assign_labels="cluster_qr").fit_predict([[0], [1], [2], [6], [7]])
    array([1, 1, 1, 0, 0])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **DeviceEstimator._parameter_constraints,
        "n_clusters": [POSITIVE_INTEGER],
        "eigen_solver": [StrOptions({"arpack", "lobpcg", "amg"}), None],
        "n_components": [POSITIVE_INTEGER, None],
        "random_state": ["random_state"],
        "n_init": [POSITIVE_INTEGER],
        "gamma": [_NON_NEGATIVE],
        "affinity": [
            StrOptions({*KERNELS, *_PRECOMPUTED_AFFINITIES, "nearest_neighbors"}),
            callable,
        ],
        "n_neighbors": [POSITIVE_INTEGER],
        "eigen_tol": [_NON_NEGATIVE, StrOptions({"auto"})],
        "assign_labels": [StrOptions({"kmeans", "discretize", "cluster_qr"})],
        "degree": [_NON_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "kernel_params": [dict, None],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
    }
    _state_codec = SPECTRAL_CODEC
    _kernel: Kernel | None
    _kept: Any

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        eigen_solver: str | None = None,
        n_components: int | None = None,
        random_state: Any = None,
        n_init: int = 10,
        gamma: float = 1.0,
        affinity: str | Callable[..., float] = "rbf",
        n_neighbors: int = 10,
        eigen_tol: float | str = "auto",
        assign_labels: str = "kmeans",
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: int = False,
        device: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.eigen_solver = eigen_solver
        self.n_components = n_components
        self.random_state = random_state
        self.n_init = n_init
        self.gamma = gamma
        self.affinity = affinity
        self.n_neighbors = n_neighbors
        self.eigen_tol = eigen_tol
        self.assign_labels = assign_labels
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the spectral embedding of `X` and cluster it.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d) or (n, n)
            The input rows, or a precomputed matrix; see `affinity`.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : SpectralClustering
            The fitted estimator.
        """
        with self._enter_fit(X) as backend, use_serial_blas():
            random_state = check_random_state(self.random_state)
            self.labels_ = convert_output(
                self._assign_labels(
                    self._compute_embedding(X, backend, random_state), backend, random_state
                ),
                backend,
                X,
            )
        return self

    @property
    def affinity_matrix_(self) -> Any:
        """The `(n, n)` affinities. For a named kernel, they are computed on first access."""
        check_is_fitted(self)
        if self._kernel is not None:
            workload = estimate_distance_matrix(self._kept)
            with self._enter_prediction(self._kept, workload) as backend:
                affinity = build_kernel_affinity(
                    backend, read_matrix(self._kept, backend), self._kernel
                )
                self._kept = convert_output(affinity.compute_matrix(), backend, self._kept)
                self._kernel = None
        return self._kept

    def __dir__(self) -> list[str]:
        """Omit an unbuilt `affinity_matrix_`: notebook displays read every listed attribute."""
        is_deferred = self.__dict__.get("_kernel") is not None
        names = (
            name for name in object.__dir__(self) if name != "affinity_matrix_" or not is_deferred
        )
        return [name for name in names if hasattr(self, name)]

    def _estimate_fit(self, X: Any) -> Workload:
        is_graph = str(self.affinity).endswith("nearest_neighbors") or (
            self.affinity == "precomputed" and is_sparse(X)
        )
        solver = estimate_solver("spectral", X, is_graph).add_families("kmeans")
        metric = "precomputed" if self.affinity in _PRECOMPUTED_AFFINITIES else "euclidean"
        if is_graph:
            return combine_workloads(solver, estimate_search("neighbors", X, metric=metric))
        return combine_workloads(solver, estimate_pairs("distances", X, metric=metric))

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 400  # the eigensolver's blocks

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = (
            self.affinity in _PRECOMPUTED_AFFINITIES
        )
        return tags

    def _compute_embedding(
        self, X: Any, backend: Backend, random_state: np.random.RandomState
    ) -> Array:
        matrix = self._read_input(X, backend, reset=True)
        self._check_shape(*matrix.shape)
        affinity = self._build_affinity(matrix, backend, X)
        # Consume as many random numbers as scikit-learn's default solver, so that the label
        # assignment is initialized from the same rows.
        rng = np.random.default_rng(int(2**53 * random_state.uniform(size=matrix.shape[0])[0]))
        tolerance = _AUTO_TOLERANCE if isinstance(self.eigen_tol, str) else float(self.eigen_tol)
        with track_progress(self.verbose, "Eigenvectors", MAX_SOLVER_STEPS, "step") as on_progress:
            criteria = ConvergenceCriteria(
                int(self.n_components or self.n_clusters), tolerance, on_progress
            )
            return compute_embedding(backend, affinity, criteria, rng).rows

    def _check_shape(self, n_samples: int, n_features: int) -> None:
        if n_samples < 2:
            raise ValueError("X has 1 sample, but spectral clustering needs at least 2.")
        for name in "n_clusters", "n_components":
            if n_samples < (count := getattr(self, name) or 0):
                raise ValueError(
                    f"n_samples={n_samples} should be >= {name}={count}: X has too few rows."
                )
        if self.affinity in _PRECOMPUTED_AFFINITIES and n_samples != n_features:
            raise ValueError(
                f"With affinity={self.affinity!r}, X must be square; got the shape "
                f"{(n_samples, n_features)}."
            )
        if self.affinity not in _PRECOMPUTED_AFFINITIES and n_samples == n_features:
            message = "X is square, but is read as features. If it holds affinities, set affinity="
            warnings.warn(f"{message}'precomputed'.", stacklevel=4)

    def _build_affinity(
        self, matrix: Matrix, backend: Backend, X: Any
    ) -> CsrMatrix | DenseAffinity:
        """Build the affinity. Store its matrix in `_kept`, or the rows if `_kernel` is set."""
        self._kernel = None
        if self.affinity in ("nearest_neighbors", "precomputed_nearest_neighbors"):
            precomputed = self.affinity in _PRECOMPUTED_AFFINITIES
            graph = build_knn_affinity(backend, matrix, int(self.n_neighbors), precomputed)
            self._kept = copy_for_callback(graph, backend, X)
            return remove_diagonal(backend.xp, graph)
        Points(backend, matrix, Metric(EUCLIDEAN)).check_finite()
        if self.affinity == "precomputed":
            is_matrix = hasattr(X, "dtype") or sparse.issparse(X)
            self._kept = X if is_matrix else copy_for_callback(matrix, backend, X)
            return build_precomputed_affinity(backend, matrix)
        if callable(self.affinity):
            rows = copy_for_callback(scale_rows(backend.xp, matrix, 1.0), backend, None)
            affinities = compute_callable_affinity(
                backend, rows, self.affinity, self.kernel_params or {}
            )
            self._kept = convert_output(affinities, backend, X)
            return build_precomputed_affinity(backend, affinities)
        self._kept = copy_for_callback(matrix, backend, X)
        self._kernel = Kernel(self.affinity, *map(float, (self.gamma, self.degree, self.coef0)))
        return build_kernel_affinity(backend, matrix, self._kernel)

    def _assign_labels(
        self, embedding: Array, backend: Backend, random_state: np.random.RandomState
    ) -> Array:
        if self.assign_labels == "discretize":
            return assign_labels_discretize(backend, embedding, random_state)
        if self.assign_labels == "cluster_qr":
            return assign_labels_cluster_qr(backend, embedding)
        options = {"n_init": self.n_init, "verbose": self.verbose, "random_state": random_state}
        return KMeans(self.n_clusters, device=backend.name, **options).fit(embedding).labels_  # type: ignore[arg-type]


def spectral_clustering(
    affinity: Any,
    *,
    n_clusters: int = 8,
    n_components: int | None = None,
    eigen_solver: str | None = None,
    random_state: Any = None,
    n_init: int = 10,
    eigen_tol: float | str = "auto",
    assign_labels: str = "kmeans",
    verbose: int = False,
    device: str | None = None,
) -> Any:
    """Run `SpectralClustering` on a precomputed affinity matrix.

    Parameters
    ----------
    affinity : array or sparse matrix of shape (n, n)
        The non-negative pairwise affinities.
    n_clusters, n_components, eigen_solver, random_state, n_init, eigen_tol, assign_labels, verbose
        As in `SpectralClustering`.
    device
        As in `SpectralClustering`.

    Returns
    -------
    labels : integer array of shape (n,)
        The cluster index of each row.
    """
    return SpectralClustering(
        n_clusters,
        eigen_solver=eigen_solver,
        n_components=n_components,
        random_state=random_state,
        n_init=n_init,
        affinity="precomputed",
        eigen_tol=eigen_tol,
        assign_labels=assign_labels,
        verbose=verbose,
        device=device,
    ).fit_predict(affinity)
