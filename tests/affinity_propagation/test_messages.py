"""The message update, the tie-breaking noise and the median of affinity propagation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpucluster import set_num_threads
from gpucluster.algorithms.affinity_propagation import similarities
from gpucluster.backend import get_backend
from gpucluster.backend.host.standard_normal import iter_normal_blocks
from tests.support.affinity_propagation import (
    assert_asymmetric_messages_match_reference,
    assert_messages_match_reference,
    make_similarity_matrix,
)
from tests.support.datasets import DATA_KINDS

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [2, 7, 33, 129, 261])
def test_messages_match_reference(n, dtype):
    assert_messages_match_reference(make_similarity_matrix("normal", n, dtype), 0.7, 4)


def test_asymmetric_mixed_sign_similarities_match_reference():
    assert_asymmetric_messages_match_reference()


@pytest.mark.cuda_path
def test_rows_exceeding_shared_memory_match_reference(monkeypatch):
    from gpucluster.backend.cuda import launch
    from gpucluster.backend.cuda.affinity_propagation import messages

    monkeypatch.setattr(messages, "get_device_limits", lambda: launch.DeviceLimits(70, 3000, True))
    monkeypatch.setattr(messages, "_THREADS_PER_SM", 32)
    monkeypatch.setattr(messages, "_MIN_ROWS_PER_BLOCK", 2)
    assert_messages_match_reference(make_similarity_matrix("normal", 141), n_iter=4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("damping, quantile", [(0.5, 0.5), (0.9, 0.0), (0.6, 0.95)])
def test_pruned_updates_are_bitwise_identical(kind, damping, quantile):
    assert_messages_match_reference(
        make_similarity_matrix(kind, 203, quantile=quantile), damping, 40
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "transform",
    [
        lambda S: S * 1e290,
        lambda S: S * 1e-290,
        lambda S: S + 1e12,
        lambda S: S - 1e6 * np.eye(len(S)),
        lambda S: S + 1e3 * np.arange(len(S))[:, None],
        lambda S: np.where(S < -4, -1e200, S),
    ],
)
def test_pruning_bounds_hold_at_extreme_scales(transform):
    assert_messages_match_reference(
        transform(make_similarity_matrix("normal", 203, quantile=0.8)), 0.7, 30
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["normal", "duplicates", "skewed"])
def test_inactive_pairs_are_removed_from_lists(kind):
    messages = assert_messages_match_reference(make_similarity_matrix(kind, 300), n_iter=130)
    earlier_messages = assert_messages_match_reference(make_similarity_matrix(kind, 300), n_iter=50)
    assert (messages.arrays.counts[:, 0] < earlier_messages.arrays.counts[:, 0]).any()


@pytest.mark.cpu_only
def test_iterations_beyond_history_length_match_reference(monkeypatch):
    monkeypatch.setattr(
        "gpucluster.backend.cpu.affinity_propagation.messages._MIN_HISTORY_LENGTH", 1
    )
    assert_messages_match_reference(make_similarity_matrix("normal", 203), 0.9, 30)


@pytest.mark.cpu_only
@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_messages_are_bitwise_identical_across_thread_counts(n_threads, monkeypatch):
    monkeypatch.setattr(
        "gpucluster.backend.cpu.affinity_propagation.messages._MIN_ROWS_FOR_MMAP", 0
    )
    set_num_threads(n_threads)
    try:
        assert_messages_match_reference(
            make_similarity_matrix("skewed", 700, quantile=0.02), n_iter=8
        )
    finally:
        set_num_threads(None)


@pytest.mark.cpu_only
@pytest.mark.parametrize("count", [1, 624, 625, 1000, 300_001])
@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64])
def test_noise_and_generator_state_match_numpy(count, generator):
    actual_state, expected_state = (np.random.RandomState(generator(count)) for _ in range(2))
    for n_words in 0, 1, 2, 619:
        assert actual_state.bytes(4 * n_words) == expected_state.bytes(4 * n_words)
        actual = np.concatenate([block.copy() for block in iter_normal_blocks(actual_state, count)])
        assert_array_equal(actual, expected_state.standard_normal(count))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 40, 101, 600])
def test_median_matches_numpy(n, dtype):
    backend = get_backend(None)
    values = np.random.default_rng(n).random((n, n)).astype(dtype)
    alternating = np.arange(n * n, dtype=dtype).reshape(n, n) % 2
    for S in values, np.floor(5 * values), alternating, 0 * values:
        assert similarities.compute_median(backend, backend.to_device(S)) == np.median(S)


def test_median_is_exact_with_biased_sample():
    backend = get_backend(None)
    S = np.random.default_rng(1).random((100, 100))
    S.flat[np.random.default_rng(0).integers(0, S.size, S.size // 16 + 1)] += 5
    assert similarities.compute_median(backend, backend.to_device(S)) == np.median(S)
