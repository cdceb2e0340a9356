"""The state of `Points` does not depend on the order in which it is read."""

import gc
import weakref

import numpy as np
import pytest

from gpucluster.backend import get_backend
from gpucluster.backend.metric import parse_metric
from gpucluster.backend.points import Points

VIEWS = {
    "take": lambda X: X.take_rows(X.backend.to_device(np.arange(3))),
    "slice_rows": lambda X: X.slice_rows(0, 3),
    "with_packing": lambda X: X.with_packing(X.packing),
    "with_pairwise_packing": lambda X: X.with_pairwise_packing(np.dtype(np.float64)),
}


def make_points():
    backend = get_backend(None)
    matrix = backend.to_device(np.arange(100.0).reshape(50, 2))
    return Points(backend, matrix, parse_metric("euclidean"))


@pytest.mark.parametrize("view", VIEWS)
def test_views_share_scale_with_source(view):
    X = make_points()
    earlier_view = VIEWS[view](X)
    initial_scale = earlier_view.scale
    X.validate_operand(X.backend.to_device(np.full((1, 2), 1e9)), "Y")
    later_view = VIEWS[view](X)
    assert earlier_view.scale == later_view.scale == X.scale < initial_scale
    assert earlier_view.magnitude_range == later_view.magnitude_range == (99, 1)


def test_cache_key_is_function_and_positional_arguments():
    def add_to_sample_count(points, first, second):
        return points.n_samples + first + second

    X = make_points()
    assert (
        X.get_cached(add_to_sample_count, 1, second=1)
        == X.get_cached(add_to_sample_count, 1, second=9)
        == 52
    )
    assert X.get_cached(add_to_sample_count, 2, second=1) == 53


def test_points_are_released_without_cycle_collector():
    X = make_points()
    X.get_cached(Points.with_pairwise_packing, np.dtype(np.float64)).check_finite()
    reference = weakref.ref(X)
    gc.disable()
    try:
        del X
        assert reference() is None
    finally:
        gc.enable()
