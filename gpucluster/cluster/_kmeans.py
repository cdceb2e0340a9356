"""Full-batch k-means (Lloyd's algorithm)."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from .._sklearn_compat import StrOptions
from ..algorithms.kmeans.lloyd import KMeansResult, compute_shift_tolerance, run_lloyd
from ..algorithms.progress import track_progress
from ..backend import Backend
from ..backend.interop import convert_any_output, convert_output, is_dask
from ..data.dataset import Dataset
from ..data.weights import to_float_or_inf
from ._base_kmeans import BaseKMeans


class KMeans(BaseKMeans):
    """K-means, k-medians or spherical k-means, exact and reproducible on CPU and GPU.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"k-means++", "random"}, array of shape (n_clusters, d) or callable, default="k-means++"
        "k-means++" samples initial centers that are far apart. Up to 50,000 rows it selects the
        same ones as scikit-learn; above that, it runs on a weighted sample. "random" samples
        distinct rows by weight. A callable is called as `init(X, n_clusters, random_state=...)` on
        a copy of the rows, or on `X` itself if that is streamed or a Dask array.
    n_init : int or "auto", default="auto"
        The number of initializations; the run with the lowest inertia is kept. "auto" is 10 for
        "random" or a callable, and otherwise 1.
    max_iter : int, default=300
        The maximum number of iterations for each initialization.
    tol : float, default=1e-4
        Stop when the sum of the squared center shifts is at most `tol` times the mean variance of
        the columns (of the normalized rows, with cosine). With 0, stop when no center moves.
    verbose : int, default=0
        1 shows progress bars.
    random_state : int, RandomState or None, default=None
        An integer gives the same labels for any device and number of threads.
    copy_x, algorithm
        Accepted and unused: `X` is never modified, and "lloyd" and "elkan" give the same result.
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
        A center is the mean (euclidean), the per-column median (manhattan), or the normalized mean
        of the normalized rows (cosine). With cosine, a zero row is at distance 1 from every center,
        gets label 0 and does not affect the centers.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, d)
        The center of each cluster.
    labels_ : int32 array of shape (n,)
        The cluster index of each row; always equal to `predict(X)`.
    inertia_ : float
        The weighted sum of squared Euclidean, of Manhattan, or of cosine distances to the centers.
    n_iter_ : int
        The number of iterations of the best run.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> KMeans(2, random_state=0).fit([[0.0], [1.0], [8.0], [9.0]]).cluster_centers_.ravel()
    array([8.5, 0.5])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **BaseKMeans._parameter_constraints,
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"lloyd", "elkan"})],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
        device: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. A weight is equivalent to that many copies of its row.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.
        sample_weight : array of shape (n,), default=None
            The weight of each row. `None` gives every row the weight 1.

        Returns
        -------
        self : KMeans
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            nonempty_count, device_names = self._run_fit(X, sample_weight, backend)
        self.device_ = device_names
        if nonempty_count < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({nonempty_count}) found smaller than n_clusters "
                f"({self.n_clusters}). X may have too few distinct rows.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _run_fit(self, X: Any, sample_weight: Any, backend: Backend) -> tuple[int, str]:
        """Return the number of nonempty clusters and the names of the devices used."""
        if self.metric == "manhattan" and is_dask(X):
            raise ValueError(
                "KMeans has no distributed fit for metric='manhattan', and X is a Dask array. Pass "
                "X.compute() or a numpy.memmap, or use metric='euclidean' or metric='cosine'."
            )
        data = self._open_dataset(X, sample_weight, backend, reset=True)
        best = self._find_best_run(X, data)
        self.cluster_centers_ = convert_output(best.centers, backend, X)
        self.labels_ = (
            convert_any_output(best.labels, backend, X) if data.is_local else self.predict(X)
        )
        self.inertia_ = to_float_or_inf(best.inertia)
        self.n_iter_ = best.n_iter
        return best.nonempty_count, data.get_device_names()

    def _find_best_run(self, X: Any, data: Dataset) -> KMeansResult:
        weights = data.load_weights()
        center_weights = data.get_center_weights(weights)
        random_state: np.random.RandomState = check_random_state(self.random_state)

        def run_once() -> KMeansResult:
            centers = self._init_centers(X, data, center_weights, random_state)
            max_iter = int(self.max_iter)
            tolerance = compute_shift_tolerance(data, self.tol)
            with track_progress(self.verbose, "K-means", max_iter, "step") as on_progress:
                return run_lloyd(
                    data, (weights, center_weights), centers, max_iter, tolerance, on_progress
                )

        return min((run_once() for _ in range(self._resolve_n_init())), key=lambda run: run.inertia)


def k_means(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    init: Any = "k-means++",
    n_init: int | str = "auto",
    max_iter: int = 300,
    verbose: int = False,
    tol: float = 1e-4,
    random_state: Any = None,
    copy_x: bool = True,
    algorithm: str = "lloyd",
    return_n_iter: bool = False,
    metric: str = "euclidean",
    device: str | None = None,
) -> tuple[Any, ...]:
    """Run `KMeans` and return the centers, the labels and the inertia.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    n_clusters, init, n_init, max_iter, verbose, tol, random_state, copy_x, algorithm, metric
        As in `KMeans`.
    sample_weight : array of shape (n,), default=None
        The weight of each row. `None` gives every row the weight 1.
    return_n_iter : bool, default=False
        Whether to also return the number of iterations.
    device
        As in `KMeans`.

    Returns
    -------
    centers : array of shape (n_clusters, d)
        The center of each cluster.
    labels : int32 array of shape (n,)
        The cluster index of each row.
    inertia : float
        As `inertia_` in `KMeans`.
    n_iter : int
        The number of iterations of the best run. Returned only if `return_n_iter` is true.
    """
    model = KMeans(
        n_clusters,
        init=init,
        n_init=n_init,
        max_iter=max_iter,
        tol=tol,
        verbose=verbose,
        random_state=random_state,
        copy_x=copy_x,
        algorithm=algorithm,
        metric=metric,
        device=device,
    ).fit(X, sample_weight=sample_weight)
    result = model.cluster_centers_, model.labels_, model.inertia_
    return (*result, model.n_iter_) if return_n_iter else result
