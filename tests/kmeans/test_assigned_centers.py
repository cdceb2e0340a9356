"""`cluster_centers_` can be assigned, after a fit or in place of one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from gpucluster import AffinityPropagation, KMeans, MeanShift, MiniBatchKMeans
from tests.support.datasets import make_data

X = 4 * make_data("normal", 40, 3)
CENTERS = np.array([[3, 0, 0], [0, 3, 0], [0, 0, 3], [-3, 0, 0], [0, -3, 1]])
DISTANCES = cdist(X, CENTERS)

each_estimator = pytest.mark.parametrize(
    "estimator_class", [KMeans, MiniBatchKMeans, MeanShift, AffinityPropagation]
)


@each_estimator
@pytest.mark.parametrize(
    "convert", [np.asarray, np.float32, np.ndarray.tolist, pd.DataFrame, sparse.csr_array]
)
def test_unfitted_model_predicts_from_assigned_centers(estimator_class, convert):
    model = estimator_class()
    model.cluster_centers_ = convert(CENTERS)
    assert_array_equal(model.predict(X), DISTANCES.argmin(axis=1))
    if hasattr(model, "transform"):
        assert_allclose(model.transform(X), DISTANCES)
        assert model.score(X) == pytest.approx(-np.square(DISTANCES.min(axis=1)).sum())
        assert len(model.get_feature_names_out()) == len(CENTERS)


@each_estimator
@pytest.mark.parametrize(
    "centers, message",
    [
        (CENTERS[:, :2], "X has 3 features, but cluster_centers_ has 2"),
        (CENTERS[0], "cluster_centers_ must have the shape"),
        (CENTERS * np.nan, "contains NaN"),
    ],
)
def test_invalid_centers_raise(estimator_class, centers, message):
    model = estimator_class()
    model.n_features_in_ = 3
    model.cluster_centers_ = centers
    for method in "predict", "transform", "score", "partial_fit":
        if hasattr(model, method):
            with pytest.raises(ValueError, match=message):
                getattr(model, method)(X)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_partial_fit_starts_from_assigned_centers(metric, is_fitted):
    options = {"metric": metric, "reassignment_ratio": 0, "random_state": 0}
    model = MiniBatchKMeans(2, **options)
    if is_fitted:
        model.partial_fit(X)
    model.cluster_centers_ = assigned_centers = CENTERS.astype(float)
    expected = MiniBatchKMeans(len(CENTERS), init=CENTERS, **options).partial_fit(X)
    assert_allclose(model.partial_fit(X).cluster_centers_, expected.cluster_centers_)
    assert_array_equal(assigned_centers, CENTERS)
