"""Rows nearly equidistant from two centers, which expose an error bound that is too tight."""

import numpy as np
import pytest
from scipy import sparse

from tests.support.distance import assert_near_ties_match_reference

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_near_ties_match_reference(offset, convert, metric):
    assert_near_ties_match_reference(offset, convert, metric)
