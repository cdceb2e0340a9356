"""A pytest plugin that runs scikit-learn's own tests, from its installed package, under the patch.

    python tests/sklearn_compat/sklearn_suite.py [pytest options]

A test in `KNOWN_DIFFERENCES` must fail, and any other must pass.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import sklearn

import gpucluster

PACKAGES = "sklearn.cluster.tests", "sklearn.metrics.cluster.tests"

# Patterns of test names, after "test_". One without brackets covers all of a test's cases.
KNOWN_DIFFERENCES = {
    "private detail": [
        "affinity_passed_to_fix_connectivity",  # how often the metric is called
        "minibatch_kmeans_init_size",  # _init_size
        "n_samples_leaves_roots",  # _get_leaves
        "sample_weight_(init|zero)",  # _init_centroids
    ],
    "exact message": [
        "affinity_propagation_(affinity_shape|non_convergence_regressiontest|predict_error)",
        "dbscan_metric_params",
        "hdbscan_(error_precomputed_and_store_centers|precomputed_dense_nan|too_many_min_samples)",
        "invalid_shape_precomputed_dist_matrix",
        "kmeans_plusplus_wrong_params",
        "kmeans_warns_less_centers_than_unique_points",
        "precomputed_connectivity_metric_with_2_connected_components",
        "warning_n_init_precomputed_centers",
        "zero_cosine_linkage_tree",
    ],
    "documented: HDBSCAN accepts any algorithm, where the test expects an error": [
        r"hdbscan_algorithms\[(correlation|cosine|matching|nan_euclidean|sqeuclidean|yule)-\w+_tree",
        r"hdbscan_algorithms\[(braycurtis|canberra|dice|hamming|jaccard|mahalanobis)-kd_tree",
        r"hdbscan_algorithms\[(rogerstanimoto|russellrao|seuclidean|sokal\w+)-kd_tree",
        "hdbscan_(cosine_metric_invalid_algorithm|precomputed_non_brute)",
        "hdbscan_(sparse|tree_invalid_metric)",
    ],
    "documented: HDBSCAN accepts asymmetric distances and disconnected graphs": [
        "hdbscan_(distance_matrix|sparse_distances_(disconnected_graph|too_few_nonzero))",
    ],
    "documented: an out-of-range latitude raises": [r"hdbscan_algorithms\[haversine-ball_tree"],
    "documented: input is never modified": ["affinity_propagation_no_copy"],
    "documented: clusters with equal centroids do not get the best score": ["davies_bouldin_score"],
    "documented: verbose draws progress bars": [
        "(kmeans_)?verbose",
        "minibatch_declared_convergence",
    ],
    "documented: an unused parameter causes no warning": [
        "warning_elkan_1_cluster",
    ],
}
IS_SKLEARN_1_9 = sklearn.__version__.startswith("1.9.")
if IS_SKLEARN_1_9:
    KNOWN_DIFFERENCES["documented: HDBSCAN has the defaults of 1.10"] = [
        "hdbscan_default_copy_warning"
    ]
else:
    KNOWN_DIFFERENCES["private detail"] += [
        "kmeans_blas_limited_in_openmp_loop",  # lloyd_iter_chunked_dense
        "kmeans_tol_scaled_by_mean_feature_variance",  # _tol
    ]
    KNOWN_DIFFERENCES["documented: input is never modified"] += [
        r"hdbscan_precomputed_copy\[\w+-False"
    ]
    KNOWN_DIFFERENCES["documented: 64-bit sparse indices work"] = [
        "kmeans_plusplus_sparse_int64_indices"
    ]

PACKAGE_PREFIX = str(Path(gpucluster.__file__).parent) + os.sep
CALLED_GPUCLUSTER = pytest.StashKey[bool]()


class SuitePlugin:
    def __init__(self):
        self.outcomes = {}
        self.unmatched = []

    def pytest_sessionstart(self):
        """Extend the patch to the private modules, from which some tests import public names."""
        from gpucluster.accel import _patch

        _patch.patch_sklearn()
        replacements = {
            id(entry.original): entry.replacement for entry in _patch.patch_entries.values()
        }
        for module_name in {entry.module_name for entry in _patch.patch_entries.values()}:
            namespace = vars(sys.modules[module_name])
            for table in namespace, namespace.get("_TREE_BUILDERS", {}):
                table.update(
                    {key: replacements[id(v)] for key, v in table.items() if id(v) in replacements}
                )

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        for reason, patterns in KNOWN_DIFFERENCES.items():
            for pattern in patterns:
                matches = [i for i in items if re.match(rf"test_{pattern}(\[|]|$)", i.name)]
                self.unmatched += [] if matches else [pattern]
                for item in matches:
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        def record_call(frame, event, argument):
            if frame.f_code.co_filename.startswith(PACKAGE_PREFIX):
                item.stash[CALLED_GPUCLUSTER] = True
                sys.setprofile(None)

        sys.setprofile(record_call)
        try:
            return (yield)
        finally:
            sys.setprofile(None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.when == "call" or not report.passed:
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self.outcomes[item.nodeid] = outcome, item.stash.get(CALLED_GPUCLUSTER, False)
        return report

    def pytest_sessionfinish(self, session):
        if self.unmatched:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        executed = [result for result in self.outcomes.values() if result[0] != "skipped"]
        groups = {
            "collected": self.outcomes.values(),
            "not skipped": executed,
            "calling gpucluster": [result for result in executed if result[1]],
        }
        for name, group in groups.items():
            passed = Counter(outcome for outcome, _ in group)["passed"]
            pass_rate = passed / max(1, len(group))
            terminalreporter.write_line(f"{name}: {passed} of {len(group)} pass, {pass_rate:.1%}")
        for pattern in self.unmatched:
            terminalreporter.write_line(f"KNOWN_DIFFERENCES pattern matches no test: {pattern}")


if __name__ == "__main__":
    os.environ.update(SKLEARN_RUN_FLOAT32_TESTS="1", SKLEARN_SKIP_NETWORK_TESTS="1")
    os.environ.update(SCIPY_ARRAY_API="1")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("pytest.ini").touch()  # isolates the run from this project's configuration
        options = ["-p", "no:cacheprovider", "-q", "--tb=short"]
        sys.exit(pytest.main([*options, *sys.argv[1:], "--pyargs", *PACKAGES], [SuitePlugin()]))
