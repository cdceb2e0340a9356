"""CPU kernels compile on a Numba release whose code generator is not patched."""

import pytest

from tests.support.processes import make_environment, run_python


@pytest.mark.cpu_only
def test_unknown_numba_release_uses_default_pipeline(tmp_path):
    program = """
import numba
numba.version_info = numba.version_info._replace(short=(9, 9))
import numpy as np, gpucluster
print(gpucluster.metrics.adjusted_rand_score(np.arange(10**6) % 7, np.arange(10**6) % 7))
"""
    result = run_python("-c", program, env=make_environment(NUMBA_CACHE_DIR=str(tmp_path)))
    assert result.stdout == "1.0\n", result.stderr
