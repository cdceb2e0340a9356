"""All GPU suites. Time targets are for an H100. gpu_check.py runs this module."""

import sys

from benchmarks import run
from benchmarks.gpu import (
    affinity_propagation,
    density,
    distance,
    hierarchy,
    kmeans,
    neighbors,
    scores,
    spectral,
)

SUITES = [
    *kmeans.SUITES,
    *distance.SUITES,
    *density.SUITES,
    *neighbors.SUITES,
    *hierarchy.SUITES,
    *spectral.SUITES,
    *affinity_propagation.SUITES,
    *scores.SUITES,
]

if __name__ == "__main__":
    sys.exit(run.main(suites=SUITES))
