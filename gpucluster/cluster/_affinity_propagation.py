"""Affinity propagation: clustering by message passing between all pairs of rows."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from .._sklearn_compat import Interval, StrOptions, validate_params
from ..algorithms.affinity_propagation import similarities
from ..algorithms.affinity_propagation.message_passing import propagate_affinity
from ..algorithms.distance.pairwise import wrap_operands
from ..backend import Backend
from ..backend.interop import (
    convert_output,
    copy_for_callback,
    import_array,
    is_sparse,
    read_matrix,
    to_numpy,
)
from ..backend.matrix import Array, Matrix, get_working_dtype, take_rows, upcast_half
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..backend.protocols.affinity_propagation import BYTES_PER_PAIR
from ..data.blocks import iter_block_ranges
from ..workloads import Workload, estimate_pairs, estimate_solver
from ._center_estimator import CenterEstimator


class AffinityPropagation(ClusterMixin, CenterEstimator):
    """Select exemplar rows, and their number, by passing messages between all pairs of rows.

    A fit needs up to 24 bytes for each pair of rows, or 20 for float32 input.

    Parameters
    ----------
    damping : float, default=0.5
        The fraction of each message that is retained from the previous iteration, in [0.5, 1).
        Increase it if a fit does not converge.
    max_iter : int, default=200
        The maximum number of message-passing iterations.
    convergence_iter : int, default=15
        The fit stops when the set of exemplars is unchanged for this many iterations.
    copy : bool, default=True
        Accepted and unused: `X` is never modified.
    preference : float or array of shape (n,), default=None
        Each row's similarity to itself. Higher values give more clusters. `None` means the median
        of the similarity matrix.
    affinity : {"euclidean", "precomputed"}, default="euclidean"
        With "euclidean", similarity is the negative squared distance between dense or sparse rows.
        With "precomputed", `X[i, k]` is the suitability of row `k` as the exemplar of row `i`: any
        finite values in a dense square matrix, symmetric or not.
    verbose : int, default=False
        1 shows a progress bar.
    random_state : int or RandomState, default=None
        Seeds the noise that breaks ties, which is the same as scikit-learn's.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    cluster_centers_indices_ : int64 array of shape (k,)
        The row indices of the exemplars, ascending. May be empty if the fit did not converge.
    cluster_centers_ : array or sparse matrix of shape (k, d)
        A copy of the exemplar rows. Not set with "precomputed".
    labels_ : int64 array of shape (n,)
        The cluster index of each row; all -1 if there is no exemplar.
    affinity_matrix_ : array of shape (n, n)
        The similarities that the fit used, including the tie-breaking noise and the preferences on
        the diagonal.
    n_iter_ : int
        The number of iterations run.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> X = [[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]]
    >>> AffinityPropagation(random_state=0).fit(X).cluster_centers_indices_
    array([1, 4])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **CenterEstimator._parameter_constraints,
        "damping": [Interval(Real, 0.5, 1, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "convergence_iter": [Interval(Integral, 1, None, closed="left")],
        "copy": ["boolean"],
        "preference": ["array-like", Interval(Real, None, None, closed="neither"), None],
        "affinity": [StrOptions({"euclidean", "precomputed"})],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        *,
        damping: float = 0.5,
        max_iter: int = 200,
        convergence_iter: int = 15,
        copy: bool = True,
        preference: Any = None,
        affinity: str = "euclidean",
        verbose: int = False,
        random_state: Any = None,
        device: str | None = None,
    ) -> None:
        self.damping = damping
        self.max_iter = max_iter
        self.convergence_iter = convergence_iter
        self.copy = copy
        self.preference = preference
        self.affinity = affinity
        self.verbose = verbose
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Select the exemplars of `X` and assign each row to one.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d), or array of shape (n, n)
            The input rows, or their similarities if `affinity` is "precomputed".
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : AffinityPropagation
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._run_fit(X, backend)
        return self

    def predict(self, X: Any) -> Any:
        """Assign each row to its nearest exemplar. Ties go to the lowest index.

        Not supported if `affinity` is "precomputed".

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        labels : int64 array of shape (n,)
            The cluster index of each row; all -1 if the model has no exemplar.
        """
        self._check_fitted()
        if not hasattr(self, "cluster_centers_"):
            raise ValueError("predict is not supported when affinity='precomputed'.")
        return self._apply_rowwise(X, self._predict_labels, np.int64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.affinity == "precomputed"
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_solver("affinity", X).add_families("distances")

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_pairs("distances", X, self.cluster_centers_)

    def _run_fit(self, X: Any, backend: Backend) -> None:
        matrix = None
        scale = 1.0
        if self.affinity == "precomputed":
            S = self._copy_similarities(X, backend)
        else:
            matrix = self._read_input(X, backend, reset=True)
            _check_available_memory(backend, matrix.shape[0], matrix.dtype)
            S, scale = similarities.compute_similarities(backend, matrix)
        exemplars, labels = self._find_clusters(
            S, self._resolve_preferences(S, scale, backend), backend
        )
        if scale != 1:
            with np.errstate(over="ignore"):
                S /= np.float64(scale)  # twice, since its square may overflow
                S /= np.float64(scale)
        self.affinity_matrix_ = convert_output(S, backend, X)
        self.cluster_centers_indices_ = convert_output(exemplars, backend, X)
        self.labels_ = convert_output(labels, backend, X)
        if matrix is None:
            self.__dict__.pop("cluster_centers_", None)
        elif len(exemplars):
            centers = take_rows(backend.xp, matrix, exemplars)
            self.cluster_centers_ = copy_for_callback(centers, backend, X)
        else:
            centers = backend.xp.empty((0, matrix.shape[1]), S.dtype)
            self.cluster_centers_ = convert_output(centers, backend, X)

    def _copy_similarities(self, X: Any, backend: Backend) -> Array:
        """Copy `X` to the device in blocks; converting it at once could make a second copy."""
        if is_sparse(X):
            try:
                check_array(to_numpy(X), input_name="X")  # raises the message that callers match
            except TypeError as error:
                raise TypeError(
                    f"{error} Precomputed similarities must be dense, since a missing entry could "
                    "mean 0 or unrelated."
                ) from None
        if getattr(X, "ndim", 0) == 2 and not hasattr(X, "columns"):
            X = import_array(X)
            dtype = self._read_input(X[:1], backend, reset=True).dtype
        else:
            X = self._read_input(X, backend, reset=True)
            dtype = X.dtype
        n_samples = len(X)
        if X.shape[1] == n_samples:
            _check_available_memory(backend, n_samples, dtype)
        S = backend.xp.empty(tuple(X.shape), get_working_dtype(dtype))
        for start, stop in iter_block_ranges(n_samples, 4 * X.shape[1]):
            S[start:stop] = upcast_half(read_matrix(X[start:stop], backend))
        Points(backend, S, Metric(EUCLIDEAN)).check_finite()
        if X.shape[1] != n_samples:
            raise ValueError(f"The similarity matrix X must be square; got the shape {S.shape}.")
        return S

    def _resolve_preferences(self, S: Array, scale: float, backend: Backend) -> np.ndarray:
        """Return one preference, or one for each row, scaled like `S`."""
        if self.preference is None:
            return np.array([similarities.compute_median(backend, S)])
        values = np.asarray(to_numpy(self.preference), np.float64).reshape(-1)
        if len(values) not in (1, len(S)):
            raise ValueError(
                f"preference must be one number, or one for each of the {len(S)} rows; got "
                f"{len(values)}."
            )
        if not np.isfinite(values).all():
            raise ValueError("preference contains NaN or infinity.")
        with np.errstate(over="ignore"):
            return values * scale * scale

    def _find_clusters(
        self, S: Array, preferences: np.ndarray, backend: Backend
    ) -> tuple[Array, Array]:
        result = propagate_affinity(
            backend,
            S,
            preferences,
            damping=float(self.damping),
            max_iter=int(self.max_iter),
            convergence_iter=int(self.convergence_iter),
            random_state=check_random_state(self.random_state),
            verbose=self.verbose,
        )
        self.n_iter_ = result.n_iter
        if not result.n_iter:
            warnings.warn(
                "All samples have mutually equal similarities, so no exemplar is better than "
                "another. The preference decides between one cluster and one for each row.",
                stacklevel=4,
            )
        elif not result.converged:
            has_exemplars = len(result.exemplars) > 0
            outcome = "may be degenerate" if has_exemplars else "are missing: all labels are -1"
            warnings.warn(
                f"Affinity propagation did not converge in max_iter={self.max_iter} iterations, "
                f"and its cluster centers {outcome}. Increase damping toward 0.9, or max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return result.exemplars, result.labels

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> Array:
        metric = Metric(EUCLIDEAN)
        if self._get_centers_shape()[0]:
            centers = read_matrix(self.cluster_centers_, backend, "cluster_centers_")
            operands = wrap_operands(backend, matrix, centers, metric)
            return backend.distance.compute_argmin(*operands).astype(np.int64)
        Points(backend, matrix, metric).check_finite()
        warnings.warn(
            "This model does not have any cluster centers, since its fit did not converge: all "
            "labels are -1.",
            ConvergenceWarning,
            stacklevel=4,
        )
        return backend.xp.full(matrix.shape[0], -1, np.int64)


def _check_available_memory(backend: Backend, n_samples: int, dtype: np.dtype) -> None:
    required_bytes = n_samples * n_samples * (get_working_dtype(dtype).itemsize + BYTES_PER_PAIR)
    try:
        backend.check_available_memory(
            required_bytes, f"Affinity propagation of {n_samples:,} rows"
        )
    except MemoryError as error:
        raise MemoryError(
            f"{error} Fit a sample and predict the other rows, or use KMeans, MeanShift or "
            "HDBSCAN, whose memory is linear."
        ) from None


@validate_params({"return_n_iter": ["boolean"]}, prefer_skip_nested_validation=False)
def affinity_propagation(
    S: Any,
    *,
    preference: Any = None,
    convergence_iter: int = 15,
    max_iter: int = 200,
    damping: float = 0.5,
    copy: bool = True,
    verbose: int = False,
    return_n_iter: bool = False,
    random_state: Any = None,
    device: str | None = None,
) -> tuple[Any, ...]:
    """Run `AffinityPropagation` on a precomputed similarity matrix.

    Parameters
    ----------
    S : array of shape (n, n)
        The pairwise similarities.
    preference, convergence_iter, max_iter, damping, copy, verbose, random_state, device
        As in `AffinityPropagation`.
    return_n_iter : bool, default=False
        Whether to also return the number of iterations.

    Returns
    -------
    cluster_centers_indices : int64 array of shape (k,)
        The row indices of the exemplars, ascending.
    labels : int64 array of shape (n,)
        The cluster index of each row.
    n_iter : int
        The number of iterations run. Returned only if `return_n_iter` is true.
    """
    model = AffinityPropagation(
        damping=damping,
        max_iter=max_iter,
        convergence_iter=convergence_iter,
        copy=copy,
        preference=preference,
        affinity="precomputed",
        verbose=verbose,
        random_state=random_state,
        device=device,
    ).fit(S)
    results = model.cluster_centers_indices_, model.labels_, model.n_iter_
    return results if return_n_iter else results[:2]
