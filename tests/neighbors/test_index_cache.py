"""On the CPU, `DBSCAN.predict` and `HDBSCAN.predict` cache an index without changing results."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpucluster import DBSCAN, HDBSCAN
from gpucluster.algorithms.neighbors.search import NeighborSearch
from tests.support.datasets import make_data

pytestmark = pytest.mark.cpu_only

X = np.concatenate([make_data("normal", 60, 2), make_data("normal", 61, 2) + 9])
QUERIES = np.concatenate([X[::5] + 0.1, [[4.0, 4.0], [30.0, 0.0]]])
each_model = pytest.mark.parametrize("make_model", [lambda: DBSCAN(0.8), lambda: HDBSCAN(10)])


def predict_without_cache(model, queries):
    return copy.deepcopy(model).predict(queries)


@each_model
@pytest.mark.parametrize("n_copies", [1, 6])
def test_index_is_built_twice_and_predictions_are_unchanged(make_model, n_copies, monkeypatch):
    model = make_model().fit(np.tile(X, (n_copies, 1)))
    builds = []
    initialize = NeighborSearch.__init__
    batches = QUERIES[:1], QUERIES[-2:], QUERIES, QUERIES[3:4].astype(np.float32)
    expected = [predict_without_cache(model, batch) for batch in batches]
    state = pickle.dumps(model)
    assert len(set(expected[2])) >= 3
    monkeypatch.setattr(NeighborSearch, "__init__", lambda *args: builds.append(initialize(*args)))
    for queries, labels in zip(batches, expected, strict=True):
        assert_array_equal(model.predict(queries), labels)
    assert len(builds) == 2
    assert pickle.dumps(model) == state


@each_model
def test_huge_or_invalid_query_does_not_affect_cache(make_model):
    model = make_model().fit(X)
    expected = [model.predict(QUERIES), model.predict(QUERIES)][0]
    assert_array_equal(model.predict(np.vstack([QUERIES, [1e200, 0]])), [*expected, -1])
    with pytest.raises(ValueError, match="orders of magnitude"):
        model.predict([[1e300, 0]])
    assert_array_equal(model.predict(QUERIES), expected)


@each_model
def test_refit_invalidates_cache_and_model_is_collectable(make_model):
    model = make_model().fit(X)
    model.predict(QUERIES), model.predict(QUERIES)
    model.fit(X[::-1] + 0.5)
    for _ in range(2):
        assert_array_equal(model.predict(QUERIES), predict_without_cache(model, QUERIES))
    model_reference = weakref.ref(model)
    model = None
    gc.collect(0)
    assert model_reference() is None


def test_predict_uses_reassigned_labels():
    model = DBSCAN(0.8).fit(X)
    original_labels = [model.predict(QUERIES), model.predict(QUERIES)][1]
    model.labels_[model.labels_ == 0] = 7
    assert_array_equal(model.predict(QUERIES), np.where(original_labels == 0, 7, original_labels))


@each_model
def test_concurrent_predictions_share_index(make_model):
    model = make_model().fit(X)
    batches = [QUERIES * 2**i for i in range(12)]
    with ThreadPoolExecutor(3) as pool:
        for queries, labels in zip(batches, pool.map(model.predict, batches), strict=True):
            assert_array_equal(labels, predict_without_cache(model, queries))
