"""The base of the estimators that predict from `cluster_centers_` alone."""

from typing import Any

import numpy as np

from ..backend import Backend
from ..backend.interop import read_matrix
from ..backend.matrix import Array, CsrMatrix, take_dense_rows
from ._base import DeviceEstimator


class CenterEstimator(DeviceEstimator):
    """Supports a user-assigned `cluster_centers_` of any matrix type, with or without a fit."""

    cluster_centers_: Any

    def _get_centers_shape(self) -> tuple[int, ...]:
        centers = self.cluster_centers_
        shape = tuple(centers.shape if hasattr(centers, "shape") else np.shape(centers))
        if len(shape) != 2:
            raise ValueError(
                f"cluster_centers_ must have the shape (n_clusters, n_features); got {shape}."
            )
        return shape

    def _read_dense_centers(self, backend: Backend) -> Array:
        centers = read_matrix(self.cluster_centers_, backend, "cluster_centers_")
        if isinstance(centers, CsrMatrix):
            return take_dense_rows(backend.xp, centers, backend.xp.arange(centers.shape[0]))
        return centers

    def _check_features(self, X: Any, n_features: int, *, reset: bool) -> None:
        if reset or hasattr(self, "n_features_in_"):
            super()._check_features(X, n_features, reset=reset)
        if not reset and n_features != (center_feature_count := self._get_centers_shape()[1]):
            raise ValueError(
                f"X has {n_features} features, but cluster_centers_ has {center_feature_count}."
            )
