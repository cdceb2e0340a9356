"""The first-use check of each kernel family, its cache, and `gpucluster selftest`."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpucluster as gc
from gpucluster import dispatch, selfcheck
from gpucluster.backend import devices, get_backend, kernel_source
from gpucluster.cli.commands import selftest
from gpucluster.selfcheck import CHECKS, CheckResult, verdicts
from gpucluster.selfcheck.reference import MismatchError, compare_values
from tests.support.entry_points import ENTRY_POINTS, X, record_backends
from tests.support.processes import make_environment

pytestmark = [
    pytest.mark.cuda_path,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

# Each mutation gives wrong values without an invalid memory access, as a miscompiled kernel may.
TENSOR_CORE_MUTATION = (
    "warp_tile.cuh",
    "__float_as_int(y.elements[w]),",
    "__float_as_int(y.elements[0]),",
)
SPARSE_MUTATION = "sparse.cuh", "y * (-2 * x)", "y * (-1.99 * x)"
MUTATIONS = {
    "distances: float64": ("pairwise.cu", "*output = value;", "*output = (float)value;"),
    "distances: tensor cores": TENSOR_CORE_MUTATION,
    "distances: sparse": SPARSE_MUTATION,
    "kmeans: seeding": (
        "initialization.cu",
        "seeds.costs[row] = cost;",
        "seeds.costs[row] = cost / 2;",
    ),
    "kmeans: tensor cores": TENSOR_CORE_MUTATION,
    "kmeans: sparse": SPARSE_MUTATION,
    "kmeans: medians": ("medians.cu", "if (splits_evenly) median", "if (0) median"),
    "neighbors: links": ("radius.cu", "root = union_sets(parents, root, other);", ""),
    "neighbors: tensor cores": TENSOR_CORE_MUTATION,
    "spanning_tree: narrow": (
        "boruvka.cu",
        "state.core_rdists ? state.core_rdists[index] : 0.0",
        "0.0",
    ),
    "spanning_tree: infinite loop": ("boruvka.cu", "(int)i, is_selected)", "(int)i, false)"),
    "ward: tree": ("ward_search.cu", "radius * APPROX_RELATIVE_FACTOR", "radius * 0.5f"),
    "linkage: chains": (
        "nn_chain.cu",
        "if (complete_linkage) return fmax(x, y)",
        "if (complete_linkage) return x",
    ),
    "spectral: rbf": ("rbf.cu", "exp2(-exponent)", "exp2(-exponent * 1.01f)"),
    "affinity: messages": (
        "messages.cu",
        "update_weight = 1 - state.damping",
        "update_weight = 1.01 - state.damping",
    ),
    "scores: dense": (
        "cluster_distances.cu",
        "accumulator.intra_sums[row] = running_sum",
        "accumulator.intra_sums[row] = running_sum * 1.001",
    ),
    "scores: sparse": ("segmented_reduce.cu", "out[i] = value;", "out[i] = value * 1.001;"),
    "labels: duplicates": (
        "duplicates.cu",
        "first_duplicates[row] = order[first]",
        "first_duplicates[row] = row",
    ),
}


@pytest.fixture(autouse=True)
def cache_directory(device, monkeypatch, tmp_path):
    """Enable the checks, with an empty result cache. CuPy's kernel cache is unchanged."""
    monkeypatch.delenv("GPUCLUSTER_SELF_CHECK")
    monkeypatch.setattr(verdicts, "_cached_results", {})
    monkeypatch.setattr(verdicts, "_get_cache_directory", lambda: tmp_path / "gpucluster")
    monkeypatch.setattr(dispatch, "MIN_GPU_WORK", -np.inf)
    monkeypatch.setattr(devices, "_auto_uses_cuda", lambda: True)
    return tmp_path / "gpucluster"


@pytest.fixture
def inject_mutation(monkeypatch):
    from gpucluster.backend.cuda import launch
    from gpucluster.backend.cuda.distance.argmin import has_tensor_cores

    read_source = kernel_source.read_source
    assert has_tensor_cores(get_backend(None))

    def clear_caches():
        launch._compile_kernel.cache_clear()
        verdicts._compute_source_digest.cache_clear()
        verdicts._cached_results.clear()

    def replace_source(file_name, old, new):
        assert old in read_source(file_name), f"{file_name} has changed: update this mutation"
        mutated = read_source(file_name).replace(old, new)
        monkeypatch.setattr(
            kernel_source,
            "read_source",
            lambda name: mutated if name == file_name else read_source(name),
        )
        clear_caches()

    yield replace_source
    clear_caches()


def replace_checks(monkeypatch, error=None):
    """Return a list that records each checked family. Each check raises `error`, if given."""
    checked_families = []

    def make_check(family):
        def check_family(backend):
            checked_families.append(family)
            if error is not None:
                raise error

        return check_family

    for family in CHECKS:
        monkeypatch.setitem(CHECKS, family, make_check(family))
    return checked_families


def compute_distances(device="cuda"):
    return gc.metrics.pairwise_distances(X, device=device)


@pytest.mark.parametrize("family", CHECKS)
def test_correct_kernels_pass(family, device, monkeypatch):
    if device == "emulator":  # where Ward's brute-force rounds take seconds
        monkeypatch.setattr(
            "gpucluster.backend.cuda.hierarchy.ward.MAX_TERMS_FOR_BRUTE_FORCE", 2**20
        )
    assert selfcheck.run_check(get_backend(None), family) == CheckResult("passed")


@pytest.mark.emulator_only
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutated_kernel_fails_family_check(inject_mutation, name):
    inject_mutation(*MUTATIONS[name])
    result = selfcheck.run_check(get_backend(None), name.split(":")[0])
    assert result.status == "mismatch", result


def test_every_family_has_a_mutation():
    assert {name.split(":")[0] for name in MUTATIONS} == set(CHECKS)


def test_nan_and_wrong_shapes_are_mismatches():
    for actual in [np.nan, 1.0], [[1.0, 1.0]], 1.0:
        with pytest.raises(MismatchError):
            compare_values("values", actual, np.ones(2), atol=1)


@pytest.mark.emulator_only
def test_only_failed_family_falls_back_to_cpu(inject_mutation):
    inject_mutation(*MUTATIONS["spanning_tree: narrow"])
    with pytest.warns(RuntimeWarning, match="runs on the CPU: the 'spanning_tree' kernels"):
        model = gc.HDBSCAN(device="auto").fit(X)
    assert model.device_ == "cpu"
    assert_array_equal(model.labels_, gc.HDBSCAN(device="cpu").fit(X).labels_)
    with pytest.raises(gc.CudaUnavailableError, match=r"device='cuda' cannot be used.*selftest"):
        gc.HDBSCAN(device="cuda").fit(X)
    assert gc.AffinityPropagation(device="auto").fit(X).device_ == "cuda:0"


def test_compile_error_is_not_cached_on_disk(inject_mutation, cache_directory):
    inject_mutation("pairwise.cu", "#include", "syntax error\n#include")
    with pytest.warns(RuntimeWarning, match="'distances' kernels failed"):
        assert_array_equal(compute_distances("auto"), compute_distances("cpu"))
    with pytest.raises(gc.CudaUnavailableError, match="error"):
        compute_distances()
    assert not list(cache_directory.glob("*"))


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_no_entry_point_uses_failed_family(name, monkeypatch):
    replace_checks(monkeypatch, MismatchError("injected"))
    with pytest.raises(gc.CudaUnavailableError, match="injected"):
        ENTRY_POINTS[name](X)
    monkeypatch.setenv("GPUCLUSTER_DEVICE", "auto")
    backend_names = record_backends(monkeypatch)
    monkeypatch.setattr(verdicts, "run_check", lambda *_: CheckResult("mismatch", "injected"))
    with pytest.warns(RuntimeWarning, match="injected"):
        ENTRY_POINTS[name](X)
    assert set(backend_names) == {"cpu"}


def test_predict_with_failed_family_raises(monkeypatch):
    replace_checks(monkeypatch)
    model = gc.KMeans(2, device="cuda").fit(X)
    replace_checks(monkeypatch, MismatchError("injected"))
    with pytest.raises(gc.CudaUnavailableError, match="injected"):
        model.predict(X)


def test_dask_worker_checks_its_own_gpu(monkeypatch):
    rows = pytest.importorskip("dask.array").from_array(X, chunks=(30, -1))
    replace_checks(monkeypatch, MismatchError("injected"))
    monkeypatch.setattr("gpucluster.inputs.select_backend", lambda *_: get_backend("cpu"))
    with pytest.raises(gc.CudaUnavailableError, match="injected"):
        gc.KMeans(2, device="cuda").fit(rows)
    with pytest.raises(gc.CudaUnavailableError, match="injected"):
        gc.metrics.rand_score(rows[:, 0] > 0, rows[:, 1] > 0, device="cuda")
    with pytest.warns(RuntimeWarning, match="injected"):
        assert gc.KMeans(2, device="auto").fit(rows).device_ == "cpu"


def test_concurrent_first_uses_run_one_check(monkeypatch):
    checked_families = replace_checks(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compute_distances, ["cuda"] * 8))
    assert checked_families == ["distances"]


@pytest.mark.parametrize("error", [None, MismatchError("injected")])
def test_result_is_cached_by_source_gpu_and_driver(monkeypatch, inject_mutation, error):
    checked_families = replace_checks(monkeypatch, error)

    def count_checks_after_restart():
        verdicts._cached_results.clear()
        assert selfcheck.get_failure(get_backend(None), "ward") == (error and "injected")
        return len(checked_families)

    assert count_checks_after_restart() == 1
    assert count_checks_after_restart() == 1
    monkeypatch.setattr(devices, "_get_driver_version", lambda: "999.1")
    assert count_checks_after_restart() == 2
    properties = {"name": b"another GPU"}
    monkeypatch.setattr("cupy.cuda.runtime.getDeviceProperties", lambda index: properties)
    assert count_checks_after_restart() == 3
    inject_mutation("common.cuh", "#pragma once", "#pragma once\n")
    assert count_checks_after_restart() == 4


@pytest.mark.emulator_only
def test_second_process_uses_cached_result(tmp_path):
    program = """
import numba
from tests import emulator
emulator.install_cupy_mock()
numba.core.dispatcher.Dispatcher._compile_for_args = None  # a check must not need Numba
from gpucluster import backend, selfcheck
failure = selfcheck.get_failure(backend.get_backend("cuda"), "scores")
print(failure, emulator.operation_counts["launches"] > 0)
"""
    variables = make_environment(CUPY_CACHE_DIR=str(tmp_path))
    for expected in "None True\n", "None False\n":
        command = [sys.executable, "-c", program]
        assert subprocess.check_output(command, env=variables, text=True) == expected


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"status": "pass', b'{"status": 1}'])
def test_corrupt_cached_result_is_replaced(monkeypatch, cache_directory, content):
    checked_families = replace_checks(monkeypatch)
    compute_distances()
    (path,) = cache_directory.iterdir()
    path.write_bytes(content)
    verdicts._cached_results.clear()
    compute_distances()
    assert len(checked_families) == 2
    assert json.loads(path.read_bytes())["status"] == "passed"


def test_unwritable_cache_is_ignored(monkeypatch, cache_directory):
    checked_families = replace_checks(monkeypatch)
    cache_directory.write_text("a file where the directory should be")
    assert_array_equal(compute_distances(), compute_distances())
    assert len(checked_families) == 1


class DriverOutOfMemoryError(RuntimeError):
    status = 2


@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt(), DriverOutOfMemoryError()])
def test_transient_error_is_not_cached(monkeypatch, cache_directory, error):
    replace_checks(monkeypatch, error)
    with pytest.raises((MemoryError, KeyboardInterrupt)):
        compute_distances("auto")
    assert not list(cache_directory.glob("*"))
    checked_families = replace_checks(monkeypatch)
    compute_distances()
    assert checked_families == ["distances"]


@pytest.fixture
def small_benchmarks(monkeypatch):
    for name, benchmark in selftest.BENCHMARKS.items():
        small_benchmark = benchmark._replace(row_count=300, feature_count=2)
        monkeypatch.setitem(selftest.BENCHMARKS, name, small_benchmark)


def test_selftest_ignores_the_cache_and_times_both_devices(monkeypatch, small_benchmarks, capsys):
    replace_checks(monkeypatch, MismatchError("stale"))
    assert selfcheck.get_failure(get_backend(None), "kmeans") == "stale"
    checked_families = replace_checks(monkeypatch)
    selftest.run_command(argparse.Namespace(device=None, json=True))
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert checked_families == [check["family"] for check in report["checks"]] == list(CHECKS)
    assert {"card", "driver", "cupy", "gpucluster"} <= report["system"].keys()
    timed_names = [
        row["name"] for row in report["benchmarks"] if row["cpu_seconds"] and row["gpu_seconds"]
    ]
    assert timed_names == ["kmeans", "dbscan", "hdbscan", "ward", "silhouette"]


@pytest.mark.emulator_only
def test_selftest_fails_on_mutated_kernel(monkeypatch, inject_mutation, small_benchmarks, capsys):
    check_scores = CHECKS["scores"]
    replace_checks(monkeypatch)
    monkeypatch.setitem(CHECKS, "scores", check_scores)
    monkeypatch.setattr(selftest, "BENCHMARKS", {"silhouette": selftest.BENCHMARKS["silhouette"]})
    inject_mutation(*MUTATIONS["scores: dense"])
    with pytest.raises(RuntimeError, match="2 of 11 self-tests failed on cuda:0"):
        selftest.run_command(argparse.Namespace(device="cuda", json=False))
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert [line.split()[0] for line in failures] == ["scores", "silhouette"]
