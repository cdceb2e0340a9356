"""Each algorithm family reproduces the results of the first release."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.recorded_results import CASES, RESULT_DIRECTORY, ROUNDED_CASES, compute_results


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_results_match_fixture(case):
    actual = compute_results(case)
    with np.load(RESULT_DIRECTORY / f"{case}.npz") as expected:
        assert actual.keys() == expected.keys()
        for name, values in actual.items():
            if case in ROUNDED_CASES and values.dtype.kind == "f":
                assert_allclose(values, expected[name], rtol=1e-11, err_msg=name, strict=True)
            else:
                assert_array_equal(values, expected[name], name, strict=True)
