"""Estimator configurations for the tests of streamed and distributed input."""

import gpucluster
from gpucluster import KMeans, MiniBatchKMeans

PREDICTORS = [
    KMeans(4, metric="cosine"),
    MiniBatchKMeans(4),
    gpucluster.AffinityPropagation(random_state=0),
    gpucluster.Birch(),
    gpucluster.DBSCAN(0.8),
    gpucluster.FeatureAgglomeration(),
    gpucluster.HDBSCAN(),
    gpucluster.MeanShift(bandwidth=1.5),
]
