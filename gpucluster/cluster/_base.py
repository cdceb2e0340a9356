"""The estimator base class: device selection, input validation and device-independent pickles."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from .._sklearn_compat import validate_parameter_constraints
from ..backend import Backend, CudaUnavailableError, check_device, get_backend, use_backend
from ..backend.devices import FORK_ERROR_MESSAGE, get_cuda_unavailable_reason
from ..backend.interop import (
    convert_any_output,
    convert_host_output,
    get_dask_meta,
    is_cudf,
    is_dask,
    is_on_gpu,
    is_sparse,
    read_matrix,
    to_numpy,
)
from ..backend.matrix import Array, Matrix, get_working_dtype
from ..data.streaming import (
    StreamingPlan,
    check_resident_memory,
    plan_stream,
    split_rows,
    stream_blocks,
)
from ..dispatch import SelfCheckError, select_backend
from ..inputs import select_client_backend
from ..state.codecs import StateCodec
from ..state.migration import migrate_attributes
from ..workloads import Workload, get_size

RowFunction = Callable[[Matrix, Backend], Array]
"""A fitted model's method that returns one result per row, on the device or the host."""

PICKLED_STATE_KEY = "saved-model state"
"""Not an identifier, so that it collides with no attribute."""

_SCALAR_TYPES = {type(None), bool, int, float, str}


class DeviceEstimator(BaseEstimator):
    """Base class of the estimators that run on the backend that `device` selects."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {"device": [str, None]}
    _predicts_from_labels: ClassVar[bool] = False
    _state_codec: ClassVar[StateCodec] = StateCodec()
    device: str | None

    def _estimate_fit(self, X: Any) -> Workload:
        """Estimate the workload of a fit. The parameters are validated already; `X` is not."""
        raise NotImplementedError

    def _estimate_prediction(self, X: Any) -> Workload:
        """Estimate the workload of a method that returns one result for each row of `X`."""
        raise NotImplementedError

    @contextmanager
    def _enter_fit(
        self, X: Any, estimate_workload: Callable[[Any], Workload] | None = None
    ) -> Iterator[Backend]:
        """Validate the parameters and yield the backend. A failed fit restores the attributes."""
        self._validate_params()
        backend = select_client_backend(
            X, self.device, (estimate_workload or self._estimate_fit)(X)
        )
        previous_attributes = self.__dict__.copy()
        with use_backend(backend):
            try:
                yield backend
                self.device_ = backend.name
            except BaseException:
                self.__dict__ = previous_attributes
                raise

    def _validate_params(self) -> None:
        """Run scikit-learn's validation, cached for scalars: it takes as long as a small fit."""
        estimator_class: Any = type(self)
        if estimator_class.get_params is not BaseEstimator.get_params:
            return super()._validate_params()
        for name in _get_parameter_names(estimator_class):
            value = getattr(self, name)
            check = _check_scalar_parameter if type(value) in _SCALAR_TYPES else _check_parameter
            check(estimator_class, name, value)
        return None

    def _check_fitted(self) -> None:
        if not hasattr(self, "device_"):
            check_is_fitted(self)

    def _select_prediction_backend(self, X: Any, workload: Workload | None = None) -> Backend:
        workload = workload or self._estimate_prediction(X)
        try:
            return select_client_backend(X, self.device, workload)
        except CudaUnavailableError as error:
            has_unusable_gpu = (
                isinstance(error, SelfCheckError)
                or get_cuda_unavailable_reason() == FORK_ERROR_MESSAGE
            )
            if getattr(self, "device_", "cpu") == "cpu" or has_unusable_gpu:
                raise
            # The model was fitted on a GPU that this machine does not have.
            backend = select_backend("auto", workload)
            warnings.warn(f"{error} This fitted model runs on {backend.name}.", stacklevel=3)
            return backend

    @contextmanager
    def _enter_prediction(self, X: Any, workload: Workload | None = None) -> Iterator[Backend]:
        """Yield the backend for a fitted model's method, and release scratch memory on exit."""
        self._check_fitted()
        backend = self._select_prediction_backend(X, workload)
        with use_backend(backend):
            yield backend

    def _apply_rowwise(
        self, X: Any, row_function: RowFunction, dtype: Any, n_outputs: int | None = None
    ) -> Any:
        """Apply `row_function` to all rows: in memory, streamed, or as a lazy Dask array.

        It returns one label of `dtype` for each row, or `n_outputs` floats whose type is `dtype`
        promoted with that of the rows.
        """
        self._check_fitted()
        workload = self._estimate_prediction(X)
        if n_outputs:
            workload = workload._replace(result_bytes=4 * n_outputs * get_size(X).row_count)
        with self._enter_prediction(X, workload) as backend:
            if is_dask(X):
                return self._apply_to_dask(X, row_function, np.dtype(dtype), n_outputs)
            if plan := plan_stream([X], backend, 8 * (n_outputs or 0)):
                self._check_features(X, X.shape[1], reset=False)
                return convert_host_output(_apply_streaming(X, row_function, plan, backend), X)
            return convert_any_output(
                row_function(self._read_input(X, backend, reset=False), backend), backend, X
            )

    def _apply_to_dask(
        self, X: Any, row_function: RowFunction, dtype: np.dtype, n_outputs: int | None
    ) -> Any:
        from ..distributed import as_row_chunks, map_row_chunks

        rows = as_row_chunks(X)
        model = object.__new__(type(self))
        self._check_features(X, rows.shape[1], reset=False)
        excluded_names = {"feature_names_in_", "" if self._predicts_from_labels else "labels_"}
        model.__dict__.update(
            (name, v) for name, v in vars(self).items() if name not in excluded_names
        )
        if n_outputs is not None:
            input_dtype = get_working_dtype(rows.dtype) if rows.dtype.kind == "f" else np.float64
            dtype = np.promote_types(dtype, input_dtype)
        chunk_function = functools.partial(
            _apply_to_chunk, model, row_function.__name__, dtype, n_outputs
        )
        return map_row_chunks(rows, chunk_function, dtype, n_outputs)

    def _read_input(self, X: Any, backend: Backend, *, reset: bool) -> Matrix:
        """Convert `X`, and record (if `reset`) or validate its feature count and names."""
        if reset and not self._has_precomputed_input():
            n_features = (*getattr(X, "shape", ()), 0, 0)[1]
            check_resident_memory(
                X, backend, self._estimate_row_bytes(n_features), type(self).__name__
            )
        matrix = read_matrix(X, backend)
        self._check_features(X, matrix.shape[1], reset=reset)
        return matrix

    def _estimate_row_bytes(self, n_features: int) -> int:
        """Return the minimum bytes per row that a fit adds to `check_resident_memory`'s count."""
        return 0

    def _has_precomputed_input(self) -> bool:
        """Return whether `X` is a precomputed matrix, which is read in place, in blocks."""
        metric = getattr(self, "affinity", getattr(self, "metric", None))
        return isinstance(metric, str) and metric.startswith("precomputed")

    def _check_features(self, X: Any, n_features: int, *, reset: bool) -> None:
        if (type(X) is np.ndarray or is_sparse(X)) and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = n_features
            if n_features == self.n_features_in_:
                return
        if is_dask(X):
            X = get_dask_meta(X)
        if is_cudf(X):
            X = X.head(0).to_pandas()
        feature_source = (
            X if hasattr(X, "columns") and not is_on_gpu(X) else np.empty((0, n_features))
        )
        validate_data(self, feature_source, reset=reset, skip_check_array=True)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes on the host, with the saved-model state for the private ones."""
        attributes = {name: _move_to_host(value) for name, value in super().__getstate__().items()}
        if type(self).__setstate__ is not DeviceEstimator.__setstate__:
            return attributes  # a subclass's own method may assign them without unpacking
        attributes, state = self._state_codec.split_state(attributes)
        return {**attributes, PICKLED_STATE_KEY: state}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if PICKLED_STATE_KEY in pickled:
            attributes = dict(pickled)
            attributes |= self._state_codec.restore_attributes(attributes.pop(PICKLED_STATE_KEY))
        else:
            attributes = migrate_attributes(self._state_codec, pickled)
        super().__setstate__(attributes)


def _move_to_host(value: Any) -> Any:
    value = value.compute() if is_dask(value) else value
    return to_numpy(value) if is_on_gpu(value) else value


@functools.lru_cache(64)
def _get_parameter_names(estimator_class: type[DeviceEstimator]) -> list[str]:
    return estimator_class._get_param_names()


def _check_parameter(estimator_class: type[DeviceEstimator], name: str, value: Any) -> None:
    validate_parameter_constraints(
        estimator_class._parameter_constraints, {name: value}, estimator_class.__name__
    )


_check_scalar_parameter = functools.lru_cache(1024, typed=True)(_check_parameter)


def _apply_streaming(
    X: Any, row_function: RowFunction, plan: StreamingPlan, backend: Backend
) -> np.ndarray:
    row_ranges = split_rows(X, plan)
    out = np.empty(0)
    for row_range, matrix in zip(row_ranges, stream_blocks(row_ranges, plan, backend), strict=True):
        block_result = to_numpy(row_function(matrix, backend))
        if not row_range.start:
            shape = X.shape[0], *block_result.shape[1:]
            required_bytes = shape[0] * block_result[:1].nbytes
            get_backend("cpu").check_available_memory(required_bytes, f"A result of shape {shape}")
            out = np.empty(shape, block_result.dtype)
        out[row_range.start : row_range.stop] = block_result
    return out


def _apply_to_chunk(
    model: DeviceEstimator, method_name: str, dtype: np.dtype, n_outputs: int | None, chunk: Any
) -> Any:
    check_device(model.device)  # raises on a worker that lacks the requested GPU
    return model._apply_rowwise(chunk, getattr(model, method_name), dtype, n_outputs)
