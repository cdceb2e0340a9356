"""Every kernel at sizes around its boundaries: those of lanes, warps, tiles and blocks.

On the emulator, each memory access is also checked for data races.
"""

import pytest

from gpucluster.backend import kernel_source
from tests.support.kernel_sweeps import SWEEPS, run_with_race_detector

pytestmark = [pytest.mark.cuda_path, pytest.mark.kernels]


@pytest.mark.parametrize("name", SWEEPS)
def test_sweep_passes_around_each_boundary(name, device):
    sizes = [boundary + offset for boundary in SWEEPS[name].boundaries for offset in (-1, 0, 1)]
    for size in sizes or [None]:
        assert not SWEEPS[name].kernel_names - run_with_race_detector(name, size, device), size


def test_every_kernel_has_a_sweep():
    covered_names = set().union(*(sweep.kernel_names for sweep in SWEEPS.values()))
    assert covered_names == set(kernel_source.get_kernel_files())
