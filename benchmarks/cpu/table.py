"""All CPU suites."""

from benchmarks.cpu import (
    affinity_propagation,
    density,
    distance,
    hierarchy,
    kmeans,
    neighbors,
    quantization,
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
    *quantization.SUITES,
]
