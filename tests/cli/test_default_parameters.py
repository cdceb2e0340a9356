"""The parameters that `fit` and `choose-k` derive from the data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score

import gpucluster
from gpucluster.cli import defaults
from tests.support.cli import run_expecting_success, run_json_report

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("working_directory")]


def fit_labels(command, X):
    """Return the labels and the report's settings."""
    np.save("t.npy", X)
    settings = run_json_report(f"{command} t.npy -o labels.npy")["settings"]
    return np.load("labels.npy"), settings


def make_grid_blobs():
    centers = 7.0 * np.indices((6, 6)).reshape(2, -1).T
    return make_blobs(720, centers=centers, random_state=0)


def test_kmeans_escapes_the_local_optimum_of_one_start():
    X, expected = make_grid_blobs()
    single_start, settings = fit_labels("fit kmeans -k 36 --n-init 1", X)
    assert_array_equal(single_start, gpucluster.KMeans(36, random_state=0).fit_predict(X))
    assert adjusted_rand_score(expected, single_start) < 0.98
    assert settings == {"refine": False}
    for flags in "", "--n-init 1 --refine":
        assert adjusted_rand_score(expected, fit_labels(f"fit kmeans -k 36 {flags}", X)[0]) > 0.99
    assert "settings: --n-init 10 --refine\n" in run_expecting_success("fit kmeans t.npy")


def test_kmeans_work_is_bounded_for_large_data(monkeypatch):
    X = make_grid_blobs()[0]
    step_work = len(X) * 36 * 10
    fit_calls = []
    fit = gpucluster.KMeans.fit
    monkeypatch.setattr(gpucluster.KMeans, "fit", lambda *a: fit_calls.append(1) or fit(*a))
    monkeypatch.setattr(defaults, "_START_BUDGET", 3 * step_work)
    monkeypatch.setattr(defaults, "_REFIT_BUDGET", step_work)
    assert fit_labels("fit kmeans -k 36", X)[1] == {"n_init": 3, "refine": True}
    assert len(fit_calls) == 2
    assert fit_labels("fit kmeans -k 200", X)[1] == {"n_init": 1, "refine": False}


@pytest.mark.parametrize(
    "algorithm, flags",
    [
        ("kmeans", ""),
        ("kmeans", "--metric cosine --seed 3"),
        ("minibatch-kmeans", ""),
        ("agglomerative", "--metric manhattan"),
        ("birch", ""),
        ("spectral", ""),
    ],
)
def test_fit_reproduces_choose_k_result(algorithm, flags):
    X = np.random.default_rng(0).uniform(-50, 50, (150, 3))
    command = f"choose-k --min-k 6 --max-k 8 --algorithm {algorithm} {flags}"
    expected, expected_settings = fit_labels(command, X)
    actual, settings = fit_labels(f"fit {algorithm} -k {expected.max() + 1} {flags}", X)
    assert_array_equal(actual, expected)
    assert settings == expected_settings


@pytest.mark.parametrize("unit", [1e-4, 1e4])
@pytest.mark.parametrize(
    "command",
    [
        "spectral -k 3",
        "spectral -k 3 --affinity laplacian",
        "spectral -k 3 --affinity chi2",
        "birch -k 3",
        "dbscan",
        "dbscan --metric minkowski --p 3",
    ],
)
def test_defaults_scale_with_data_and_printed_settings_reproduce_fit(command, unit):
    X, expected = make_blobs(240, centers=[[10, 10], [20, 10], [15, 20]], random_state=0)
    labels, settings = fit_labels(f"fit {command}", X * unit)
    assert adjusted_rand_score(expected, labels) > 0.85
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    repeated, settings = fit_labels(f"fit {command} {flags}", X * unit)
    assert_array_equal(repeated, labels)
    assert settings == {}


def test_spectral_kernel_is_narrow_enough_for_curved_clusters():
    X, expected = make_moons(300, noise=0.05, random_state=0)
    assert adjusted_rand_score(expected, fit_labels("fit spectral -k 2", X)[0]) == 1


def test_spectral_kernel_is_wide_enough_for_sparse_clusters():
    centers = [[0, 0], [1, 0], [20, 0], [20, 20]]
    X, expected = make_blobs(
        [200, 200, 25, 25], centers=centers, cluster_std=[0.03, 0.03, 1, 1], random_state=0
    )
    labels = fit_labels("fit spectral -k 4 --affinity rbf", X)[0]
    assert adjusted_rand_score(expected, labels) == 1


@pytest.mark.parametrize("expected_by_blob", [[0, 0, 1, 1], [0, 1, 2, 3]])
def test_spectral_joins_the_nearest_of_distant_blobs(expected_by_blob):
    X, blobs = make_blobs(120, centers=[[0, 0], [90, 0], [900, 0], [990, 0]], random_state=0)
    labels = fit_labels(f"fit spectral -k {max(expected_by_blob) + 1}", X)[0]
    assert adjusted_rand_score(np.array(expected_by_blob)[blobs], labels) == 1


def test_spectral_uses_a_neighbor_graph_for_outliers_and_large_data(monkeypatch):
    X, expected = make_blobs(200, centers=[[0, 0], [4, 0]], random_state=0)
    X[:3] = [[0, 7], [0.1, 7], [0, 7.1]]
    labels, settings = fit_labels("fit spectral -k 2", X)
    assert settings == {"affinity": "nearest_neighbors"}
    assert adjusted_rand_score(expected, labels) > 0.7
    assert fit_labels("fit spectral -k 2", X[3:])[1]["affinity"] == "rbf"
    monkeypatch.setattr(defaults, "_MAX_ROWS_FOR_DENSE_KERNEL", 100)
    assert fit_labels("fit spectral -k 2", X[3:])[1] == settings


@pytest.mark.parametrize("command", ["dbscan", "birch -k 3", "spectral -k 3"])
def test_defaults_handle_duplicate_rows(command):
    expected = np.arange(60) % 3
    X = np.array([[0.011, 0.02], [0.03, 0.051], [0.07, 0.012]])[expected]
    assert adjusted_rand_score(expected, fit_labels(f"fit {command}", X)[0]) == 1
