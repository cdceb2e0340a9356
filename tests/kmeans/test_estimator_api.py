"""The scikit-learn API and the input validation of `KMeans` and `MiniBatchKMeans`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpucluster import KMeans, MiniBatchKMeans
from tests.support.datasets import make_data

each_estimator = pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])


@each_estimator
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frame_feature_names_are_preserved(estimator_class, library):
    X = make_data("normal", 60, 2)
    module = pytest.importorskip(library)
    frame = module.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = estimator_class(3, max_iter=5, random_state=0).set_output(transform=library).fit(frame)
    assert_array_equal(model.feature_names_in_, ["a", "b"])
    assert_array_equal(
        model.predict(frame), estimator_class(3, max_iter=5, random_state=0).fit(X).labels_
    )
    assert list(model.transform(frame).columns) == list(model.get_feature_names_out())
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])
    assert not hasattr(model.fit(X), "feature_names_in_")
    assert model.fit(module.DataFrame(X.astype(np.float32))).cluster_centers_.dtype == np.float32


@pytest.mark.cpu_only
def test_pipeline_works_in_grid_search():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 5]}, cv=2)
    assert search.fit(make_data("normal", 100, 2)).best_params_ == {"kmeans__n_clusters": 5}


@each_estimator
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_half_precision_gives_float32_centers(estimator_class, metric):
    X = make_data("normal", 150, 40, np.float16)
    half, full = (
        estimator_class(3, metric=metric, max_iter=4, random_state=0).fit(data)
        for data in (X, X.astype(np.float32))
    )
    assert half.cluster_centers_.dtype == half.transform(X).dtype == np.float32
    assert_array_equal(half.cluster_centers_, full.cluster_centers_)


@each_estimator
def test_progress_bar_requires_verbose(estimator_class, capsys):
    pytest.importorskip("tqdm")
    X = make_data("normal", 100, 2)
    estimator_class(3, max_iter=5).fit(X)
    assert capsys.readouterr() == ("", "")
    estimator_class(3, max_iter=5, verbose=1).fit(X)
    assert "means: 100%" in capsys.readouterr().err


def make_rows_with_element(value):
    X = make_data("normal", 20, 2)
    X[13, 1] = value
    return X


VALID = make_rows_with_element(0)


@each_estimator
@pytest.mark.parametrize(
    "X, options, weights, message",
    [
        (make_rows_with_element(np.nan), {}, None, "X contains NaN"),
        (make_rows_with_element(-np.inf), {"metric": "cosine"}, None, "X contains infinity"),
        (make_rows_with_element(1.7e308), {}, None, "orders of magnitude"),
        (np.ma.masked_greater(VALID, 1), {}, None, "masked"),
        (VALID[:0], {}, None, "0 sample"),
        (VALID[:, :0], {}, None, "0 feature"),
        (VALID[:, 0], {}, None, "Expected 2D array"),
        (VALID[None], {}, None, "dim 3"),
        (VALID + 1j, {}, None, "Complex"),
        ([["a", "b"]] * 9, {}, None, "could not convert"),
        (VALID[:2], {}, None, "n_samples=2 should be >= n_clusters=3"),
        (VALID, {"n_clusters": 0}, None, "n_clusters"),
        (VALID, {"tol": -1}, None, "tol"),
        (VALID, {"metric": "chebyshev"}, None, "metric"),
        (VALID, {"device": "gpu"}, None, "device must be"),
        (VALID, {"init": VALID[:2]}, None, "number of clusters 3"),
        (VALID, {"init": np.eye(3)}, None, "features of the data 2"),
        (VALID, {"init": VALID[:3] * np.nan}, None, "init contains NaN"),
        (VALID, {"init": "random"}, np.eye(20)[0], "rows of positive weight"),
        (VALID, {}, np.ones(19), "X has 20 rows"),
        (VALID, {}, -np.ones(20), "negative"),
        (VALID, {}, np.zeros(20), "above zero"),
        (VALID, {}, np.full(20, np.nan), "sample_weight contains NaN"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(
    estimator_class, X, options, weights, message
):
    model = estimator_class(**{"n_clusters": 3, **options})
    with pytest.raises(ValueError, match=message):
        model.fit(X, sample_weight=weights)
    assert not [name for name in vars(model) if name.endswith("_")]
    with pytest.raises(NotFittedError):
        model.predict(VALID)


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_invalid_input_to_fitted_model_raises(method):
    call = getattr(KMeans(3, random_state=0).fit(VALID), method)
    with pytest.raises(ValueError, match="X contains NaN"):
        call(make_rows_with_element(np.nan))
    with pytest.raises(ValueError, match="expecting 2 features"):
        call(np.eye(3))


def test_tensor_input_gives_tensor_output(device):
    torch = pytest.importorskip("torch")
    tensor_device = "cuda" if device == "cuda" else "cpu"
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        X = torch.tensor(
            make_data("normal", 90, 40), dtype=dtype, device=tensor_device, requires_grad=True
        )
        model = KMeans(3, random_state=0).fit(X, sample_weight=torch.ones(90, device=tensor_device))
        assert model.cluster_centers_.dtype == torch.float32
        assert model.labels_.device == model.transform(X).device == X.device
        expected = KMeans(3, random_state=0).fit(X.detach().float().cpu().numpy()).labels_
        assert_array_equal(model.predict(X).cpu().numpy(), expected)
