"""scikit-learn's clustering and clustering-metric tests, under the patch."""

import re

import pytest

from tests.sklearn_compat.sklearn_suite import IS_SKLEARN_1_9
from tests.support.processes import REPOSITORY_ROOT, make_environment, run_python

MIN_PASS_RATE = 0.92 if IS_SKLEARN_1_9 else 0.915


@pytest.mark.large
def test_sklearn_tests_pass_except_known_differences():
    result = run_python(
        REPOSITORY_ROOT / "tests" / "sklearn_compat" / "sklearn_suite.py",
        env=make_environment(REPOSITORY_ROOT, OMP_NUM_THREADS="1"),
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
    counts = dict(re.findall(r"^([\w ]+): (\d+ of \d+) pass", result.stdout, re.MULTILINE))
    n_passed, n_calling = map(int, counts["calling gpucluster"].split(" of "))
    assert n_calling > 0.8 * int(counts["collected"].split(" of ")[1]), "the patch is not active"
    assert n_passed >= MIN_PASS_RATE * n_calling
