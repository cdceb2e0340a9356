"""The sweep over every interface, and the standalone benchmarks."""

import inspect
import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

import gpucluster
from benchmarks import run_sweep
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.model import InvalidOutputError
from benchmarks.harness.runner import TIMED_OUT
from benchmarks.harness.sweep import Sweep
from benchmarks.standalone import huge
from benchmarks.sweep.table import SUITES

pytestmark = pytest.mark.cpu_only

SUITES_BY_NAME = {suite.name: suite for suite in SUITES}
METHODS = "fit", "partial_fit", "predict", "transform", "inverse_transform", "score"


def reduce_suite(suite):
    return replace(suite, cases=suite.cases[:1], implementations=suite.implementations[:2])


def test_every_public_name_and_method_is_swept():
    expected = {"choose_k", "kneighbors"}
    for module in gpucluster.cluster, gpucluster.metrics, gpucluster.plots:
        for name in module.__all__:
            member = getattr(module, name)
            methods = [m for m in METHODS if inspect.isclass(member) and hasattr(member, m)]
            expected |= {f"{name}.{method}" for method in methods} or {name}
    assert expected - {name.partition(",")[0] for name in SUITES_BY_NAME} == set()


def test_every_interface_passes_smoke_run(capsys):
    """Plots are slow, and `test_benchmarks` covers those of labels."""
    suites = [reduce_suite(suite) for suite in SUITES if not suite.name.startswith("plot_")]
    assert (
        run_sweep.main(["--toy"], [*suites, reduce_suite(SUITES_BY_NAME["plot_dendrogram"])]) == 0
    )
    stdout, log = capsys.readouterr()
    assert all(f"`{suite.name}`" in stdout for suite in suites)
    assert "failed" not in log
    assert "wrong" not in log


def test_slow_baseline_times_out_and_its_lower_bound_is_cached(tmp_path, capsys):
    suite = SUITES_BY_NAME["mean_shift"]
    cache_path = tmp_path / "times.json"
    suite = replace(suite, cases=[next(case for case in suite.cases if case.n_samples == 1000)])
    (row,) = Sweep(cache_path, False, 0.0).run_suites([suite])
    assert row.baseline_result.error == TIMED_OUT
    assert row.speedup == row.baseline_result.seconds / row.result.seconds < math.inf
    assert len(json.loads(cache_path.read_text())) == 2
    capsys.readouterr()
    assert Sweep(cache_path, True, 0.0).run_suites([suite]) == [row]
    assert not capsys.readouterr().err  # nothing ran


@pytest.mark.parametrize(
    "name, key, corrupt",
    [
        ("DBSCAN.predict", "labels", lambda labels: labels + 1),
        ("pairwise_distances_argmin, 10 rows", "value", lambda rows: rows // 2),
        ("kneighbors", "neighbors", lambda result: (result[0], result[1] // 2)),
        ("MeanShift.predict", "fit", lambda fit: (fit[0], np.roll(fit[1], 1))),
        ("Birch.transform", "transform", lambda distances: 1.1 * distances),
        ("FeatureAgglomeration.transform", "transform", lambda pooled: pooled[:, ::-1]),
    ],
)
def test_corrupt_output_raises(name, key, corrupt):
    suite = SUITES_BY_NAME[name]
    inputs = make_inputs(suite.cases[0])
    case = suite.cases[0].resolve_radius(inputs)
    output = suite.implementations[0].prepare(case, inputs)()
    assert suite.verify(case, inputs, output) > 0
    with pytest.raises(InvalidOutputError):
        suite.verify(case, inputs, {**output, key: corrupt(output[key])})


def test_huge_array_benchmark_at_small_size(capsys):
    huge.main(2**14, 8)
    assert "calinski_harabasz_score" in capsys.readouterr().out


def test_suites_are_picklable():
    assert [suite.name for suite in pickle.loads(pickle.dumps(SUITES))] == list(SUITES_BY_NAME)
