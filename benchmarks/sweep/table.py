"""All sweep suites. A name is a public name, optionally followed by a comma and a variant."""

from benchmarks.sweep import (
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
