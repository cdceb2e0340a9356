"""The `VectorQuantizer` estimator."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from ..algorithms.distance.pairwise import wrap_operands
from ..backend import Backend
from ..backend.host.small_row_unique import has_small_rows
from ..backend.interop import (
    convert_output,
    is_on_gpu,
    is_sparse,
    is_tensor,
    read_matrix,
    to_native_array,
)
from ..backend.matrix import Array, CsrMatrix, Matrix, get_working_dtype, upcast_half
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..cluster import KMeans
from ..cluster._base import DeviceEstimator
from ..data.weights import read_weights
from ..workloads import Workload, estimate_pairs, estimate_quantization
from ._unique_values import find_unique_values, iter_block_slices, look_up_values

_SMALL_INTEGER_DTYPES = "int8", "uint8", "int16", "uint16"
_KMEANS_PARAMETERS = "n_clusters", "n_init", "max_iter", "tol", "verbose", "random_state"


class VectorQuantizer(OneToOneFeatureMixin, TransformerMixin, DeviceEstimator):
    """Encode each row as the index of its nearest vector in a codebook fitted by k-means.

    Duplicate rows are merged before the fit, and weighted by their count.

    Parameters
    ----------
    n_clusters : int, default=256
        The maximum number of vectors in the codebook. Input with at most this many unique rows is
        encoded losslessly.
    n_init, max_iter, tol, verbose, random_state, device
        As in `KMeans`.

    Attributes
    ----------
    codebook_ : array of shape (k, d)
        The code vectors. float32 for 8-bit or 16-bit integer input; otherwise the dtype of the
        centers of `KMeans`.
    distortion_ : float
        The weighted mean squared distance from the training rows to their code vectors.
    n_iter_ : int
        The number of k-means iterations.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> model = VectorQuantizer(2, random_state=0).fit([[0.0], [1.0], [8.0], [9.0]])
    >>> codes = model.encode([[2.0], [7.0]])
    >>> codes, model.decode(codes).ravel()
    (array([1, 0], dtype=uint8), array([0.5, 8.5]))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        name: KMeans._parameter_constraints[name] for name in (*_KMEANS_PARAMETERS, "device")
    }

    def __init__(
        self,
        n_clusters: int = 256,
        *,
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        device: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the codebook to `X`. A weight is equivalent to that many copies of its row.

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
        self : VectorQuantizer
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            rows, weights = self._read_weighted_rows(X, sample_weight, backend)
            codebook, self.distortion_, self.n_iter_ = self._fit_codebook(rows, weights, backend)
            self.codebook_ = convert_output(codebook, backend, X)
        return self

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_quantization(X, self.n_clusters)

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_pairs("distances", X, self.codebook_).add_families("labels")

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 24

    def encode(self, X: Any) -> Any:
        """Return the index of each row's nearest code vector. Ties go to the lowest index.

        The dtype is the smallest of uint8, uint16 and uint32 that can index the codebook.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        codes : array of shape (n,)
            Row indices into `codebook_`.
        """
        self._check_fitted()
        if not _has_small_integer_dtype(X):
            return self._apply_rowwise(X, self._encode_rows, get_code_dtype(len(self.codebook_)))
        with self._enter_prediction(X) as backend:
            rows = self._read_integers(X, backend, reset=False)
            return convert_output(self._encode_integers(rows, backend), backend, X)

    def decode(self, codes: Any) -> Any:
        """Look up the code vectors of integer `codes` of any shape, along a new last axis.

        Parameters
        ----------
        codes : integer array
            Row indices into `codebook_`.

        Returns
        -------
        vectors : array of shape (*codes.shape, d)
            Equal to `codebook_[codes]`.
        """
        self._check_fitted()
        with self._enter_prediction(codes, Workload((), 0, (codes, self.codebook_))) as backend:
            code_array = to_native_array(codes, backend)
            codebook = self._read_codebook(backend)
            code_array = code_array if is_on_gpu(code_array) else np.asarray(code_array)
            if code_array.size and code_array.dtype.kind not in "iu":
                raise ValueError(f"codes must be integers; got {code_array.dtype}.")
            n_codes = len(codebook)
            if (
                code_array.size
                and not 0 <= int(code_array.min()) <= int(code_array.max()) < n_codes
            ):
                raise ValueError(
                    f"codes must be from 0 to {n_codes - 1}; got {int(code_array.min())} to "
                    f"{int(code_array.max())}."
                )
            device_codes = backend.to_device(
                code_array.astype(get_code_dtype(len(codebook)), copy=False)
            )
            return convert_output(
                look_up_values(backend.xp, codebook, device_codes), backend, codes
            )

    def transform(self, X: Any) -> Any:
        """Replace each row with its nearest code vector, as `decode(encode(X))` does.

        The result is float64 if `X` is.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        quantized : array of shape (n, d)
            Rows of `codebook_`.
        """
        if _has_small_integer_dtype(X):
            return self.decode(self.encode(X))
        self._check_fitted()
        return self._apply_rowwise(
            X, self._quantize_rows, f"f{self.codebook_.itemsize}", self.n_features_in_
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read_integers(self, X: Any, backend: Backend, *, reset: bool) -> Array:
        """Like `_read_input`, but without the conversion to floats."""
        self._check_features(X, X.shape[1], reset=reset)
        return backend.to_device(to_native_array(X, backend))

    def _read_weighted_rows(
        self, X: Any, sample_weight: Any, backend: Backend
    ) -> tuple[Any, np.ndarray]:
        """Return the unique rows of positive weight, or sparse `X` as is, and the weights."""
        are_integers = _has_small_integer_dtype(X)
        matrix = (self._read_integers if are_integers else self._read_input)(X, backend, reset=True)
        weights = read_weights(sample_weight, matrix.shape[0])
        if isinstance(matrix, CsrMatrix):
            return X, np.ones(matrix.shape[0]) if weights is None else weights
        rows, counts, inverse = find_unique_values(
            backend, matrix if are_integers else upcast_half(matrix)
        )
        if weights is None:
            weights = backend.to_host(counts).astype(np.float64)
        else:
            weights = np.bincount(backend.to_host(inverse), weights)
        rows = rows.astype(np.float32) if are_integers else rows
        Points(backend, rows, Metric(EUCLIDEAN)).check_finite()
        if weights.all():
            return rows, weights
        return rows.take(backend.to_device(np.flatnonzero(weights)), axis=0), weights[weights > 0]

    def _fit_codebook(
        self, rows: Any, weights: np.ndarray, backend: Backend
    ) -> tuple[Array, float, int]:
        if len(weights) <= self.n_clusters and not is_sparse(rows):
            return rows.copy(), 0.0, 1
        options = {name: getattr(self, name) for name in _KMEANS_PARAMETERS}
        options["n_clusters"] = min(int(self.n_clusters), len(weights))
        model = KMeans(**options, device=backend.name).fit(rows, sample_weight=weights)
        codebook = read_matrix(model.cluster_centers_, backend)
        return codebook, model.inertia_ / float(weights.sum()), model.n_iter_

    def _read_codebook(self, backend: Backend) -> Array:
        return upcast_half(read_matrix(self.codebook_, backend, "codebook_"))

    def _encode_rows(self, matrix: Matrix, backend: Backend) -> Array:
        return find_nearest_codes(backend, matrix, self._read_codebook(backend))

    def _quantize_rows(self, matrix: Matrix, backend: Backend) -> Array:
        codebook = self._read_codebook(backend)
        codebook = codebook.astype(
            np.promote_types(codebook.dtype, get_working_dtype(matrix.dtype))
        )
        return look_up_values(backend.xp, codebook, self._encode_rows(matrix, backend))

    def _encode_integers(self, rows: Array, backend: Backend) -> Array:
        if has_small_rows(rows):
            unique_rows, _, inverse = find_unique_values(backend, rows)
            return look_up_values(
                backend.xp, self._encode_rows(unique_rows.astype(np.float32), backend), inverse
            )
        blocks = (rows[row_slice].astype(np.float32) for row_slice in iter_block_slices(len(rows)))
        return backend.xp.concatenate([self._encode_rows(block, backend) for block in blocks])


def _has_small_integer_dtype(X: Any) -> bool:
    is_array = type(X) in (np.ndarray, np.memmap) or is_tensor(X) or is_on_gpu(X)
    if not is_array or is_sparse(X) or len(getattr(X, "shape", ())) != 2 or 0 in X.shape:
        return False
    return str(getattr(X, "dtype", None)).removeprefix("torch.") in _SMALL_INTEGER_DTYPES


def get_code_dtype(codebook_size: int) -> np.dtype:
    return np.min_scalar_type(codebook_size - 1)


def find_nearest_codes(backend: Backend, rows: Matrix, codebook: Array) -> Array:
    operands = wrap_operands(backend, rows, codebook, Metric(EUCLIDEAN), ("X", "codebook_"))
    return backend.distance.compute_argmin(*operands).astype(get_code_dtype(len(codebook)))
