"""The CPU benchmark runner: smoke runs, output verification and stored results."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import run
from benchmarks.cpu import distance, kmeans
from benchmarks.harness import checks
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.model import Case, Implementation, InvalidOutputError, Result
from benchmarks.harness.storage import load_runs
from benchmarks.harness.tables import render_table
from benchmarks.run import SUITES

pytestmark = pytest.mark.cpu_only

LLOYD = SUITES[0]
CASE = Case("uniform", 600, 3, 8)


def test_every_suite_passes_smoke_run(capsys):
    suites = [replace(suite, cases=suite.cases[::3]) for suite in SUITES]
    assert run.main(["--toy"], suites) == 0
    stdout = capsys.readouterr().out
    assert all(suite.title in stdout for suite in SUITES)
    assert "failed" not in stdout
    assert "wrong" not in stdout


def test_invalid_output_and_missing_baseline_have_no_time(capsys):
    # The labels match the centers, so only the cross-check detects max_iter=1.
    prepare_one_step = partial(kmeans.prepare_lloyd, "sklearn", max_iter=1)
    one_step = Implementation("one step", prepare_one_step, "sklearn")
    missing = Implementation("missing", kmeans.prepare_faiss_lloyd, "no_such_library")
    suite = replace(
        LLOYD, cases=[CASE], implementations=[one_step, LLOYD.implementations[1], missing]
    )
    assert run.main(["--toy"], [suite]) == 1
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[1].startswith("wrong: cost")
    assert cells[3:5] == ["missing", ""]


def exit_process(case, inputs):
    os._exit(1)


def test_run_survives_worker_exit_and_stores_results(tmp_path, capsys):
    crashing = Implementation("crashing", exit_process, "sklearn")
    suite = replace(LLOYD, cases=[CASE], implementations=[LLOYD.implementations[1], crashing])
    json_path = tmp_path / "results.json"
    arguments = ["--toy", "--saved", str(tmp_path / "cache"), "--json", str(json_path)]
    assert run.main(arguments, [suite]) == 0
    report = capsys.readouterr().out
    assert "failed: the worker process died" in report
    (stored,) = load_runs(json_path)
    assert render_table(stored["tables"]["lloyd"]) in report
    assert stored["environment"]["versions"]["numpy"] == np.__version__
    assert stored["environment"]["is_smoke"]
    assert run.main(arguments, [suite]) == 0
    assert capsys.readouterr().out == report  # the times come from the cache


def test_cross_check_rejects_higher_cost_and_accepts_lower_cost():
    results = [Result(1.0, None, cost) for cost in (100, 105, 100.1, 150, 90, np.nan)]
    has_error = [bool(result.error) for result in checks.cross_check_results(LLOYD, results)]
    assert has_error == [False, False, False, True, False, True]


@pytest.mark.parametrize(
    "call, corrupt",
    [
        ("predict", lambda labels: (labels + 1) % 8),
        ("predict", lambda labels: labels - 1),
        ("transform", lambda distances: distances * 1.02),
        ("transform", lambda distances: distances * np.nan),
    ],
)
def test_corrupt_output_raises(call, corrupt):
    case = replace(CASE, call=call)
    inputs = make_inputs(case)
    output = distance.prepare_query("gpucluster", case, inputs)()
    assert checks.verify_query(case, inputs, output) > 0
    with pytest.raises(InvalidOutputError):
        checks.verify_query(case, inputs, {"value": corrupt(output["value"])})
