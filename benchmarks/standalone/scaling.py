"""Time and memory at a base size and at ten times that size. Takes the options of run.py."""

import sys
from dataclasses import replace

from benchmarks import run
from benchmarks.cpu import table
from benchmarks.cpu.hierarchy import verify_sorted_heights
from benchmarks.harness.model import F64, Call, Case, Implementation, Inputs, Suite

MILLION = 1_000_000


def _prepare_linkage(case: Case, inputs: Inputs) -> Call:
    from gpucluster.cluster import linkage

    return lambda: {"heights": linkage(inputs.X, case.call, device="cpu")[:, 2]}


def _make_scaling_suite(name: str, case: Case) -> Suite:
    """Return the CPU suite `name` at both sizes of `case`, without its baselines."""
    suite = next(suite for suite in table.SUITES if suite.name == name)
    cases = [case, replace(case, n_samples=10 * case.n_samples)]
    return Suite(name, suite.title, cases, suite.implementations[:1], suite.verify)


SUITES = [
    _make_scaling_suite("lloyd", Case("mixture", MILLION, 16, 64)),
    _make_scaling_suite("minibatch", Case("mixture", MILLION, 16, 64)),
    _make_scaling_suite("sparse", Case("baskets", MILLION // 10, 5000, 16, F64)),
    _make_scaling_suite("predict", Case("mixture", MILLION, 16, 64, call="predict")),
    _make_scaling_suite("centroids", Case("mixture", MILLION, 16, 64, call="davies_bouldin_score")),
    _make_scaling_suite("labels", Case("uniform", MILLION, 2, 100, F64, "adjusted_rand_score")),
    _make_scaling_suite("kneighbors", Case("outlier", MILLION, 3, 10, F64)),
    _make_scaling_suite("hdbscan", Case("outlier", MILLION, 2, 10, F64)),
    _make_scaling_suite("meanshift", Case("mixture", MILLION, 2, 0, call="bins", radius=1.0)),
    _make_scaling_suite("birch", Case("mixture", MILLION, 3, 10, F64, radius=0.5)),
    replace(
        _make_scaling_suite("ward", Case("outlier", MILLION, 2, 10, F64, "ward")),
        implementations=[Implementation("gpucluster", _prepare_linkage)],
        verify=verify_sorted_heights,
    ),
    _make_scaling_suite("single", Case("outlier", MILLION, 2, 10, F64)),
]

if __name__ == "__main__":
    sys.exit(run.main(suites=SUITES))
