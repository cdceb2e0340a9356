"""Seeded calls of each algorithm family, whose results are recorded in `fixtures/results/`.

`python -m tests.support.recorded_results` records each case that has no file, with whichever
gpucluster is on `PYTHONPATH`. An existing file is never rewritten.
"""

from pathlib import Path

import numpy as np
from scipy import sparse

import gpucluster as gc
from gpucluster import metrics
from gpucluster.backend.interop import to_numpy

RESULT_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "results"


def make_blobs(seed, n_samples, n_features, separation=3.0):
    """Five clusters. The noise is a sum of uniform draws, so no math library affects its bits."""
    random_state = np.random.RandomState(seed)
    labels = random_state.randint(5, size=n_samples)
    centers = separation * random_state.random_sample((5, n_features))
    noise = sum(random_state.random_sample((3, n_samples, n_features)))
    return centers[labels] + noise, labels


X, LABELS = make_blobs(0, 400, 3)
QUERIES = X[:40] * 1.125
WIDE = make_blobs(1, 300, 24, separation=0.75)[0]
SEPARATED = make_blobs(2, 120, 3, separation=12.0)[0]
DUPLICATED = np.tile(X[:60], (6, 1))
WEIGHTS = 1 + np.arange(len(X)) % 7 / 3


def get_attributes(model, *names):
    return {name: getattr(model, name) for name in ("labels_", *names)}


def fit_kmeans(model, X, **fit_parameters):
    model.fit(X, **fit_parameters)
    return get_attributes(model, "cluster_centers_", "inertia_", "n_iter_")


def fit_dbscan(X):
    model = gc.DBSCAN(0.4, min_samples=8).fit(X)
    return {**get_attributes(model, "core_sample_indices_"), "predict": model.predict(QUERIES)}


def fit_hdbscan(X):
    model = gc.HDBSCAN(8, store_centers="both", gen_min_span_tree=True).fit(X)
    names = "probabilities_", "centroids_", "medoids_", "minimum_spanning_tree_"
    return {**get_attributes(model, *names), "predict": model.predict(QUERIES)}


def fit_hierarchy(linkage, X, **parameters):
    model = gc.AgglomerativeClustering(5, linkage=linkage, compute_distances=True, **parameters)
    return get_attributes(model.fit(X), "children_", "distances_")


def compute_neighbors():
    distances, indices = gc.kneighbors(QUERIES, X, k=6)
    argmin = metrics.pairwise_distances_argmin(X, QUERIES)
    return {"distances": distances, "indices": indices, "argmin": argmin}


def compute_scores():
    internal = "silhouette_score", "calinski_harabasz_score", "davies_bouldin_score"
    external = "adjusted_rand_score", "adjusted_mutual_info_score", "v_measure_score"
    scores = {name: getattr(metrics, name)(X, LABELS) for name in internal}
    return scores | {name: getattr(metrics, name)(LABELS, X[:, 0] > 3) for name in external}


BITWISE_CASES = {
    "kmeans": lambda: fit_kmeans(gc.KMeans(7, random_state=0), X, sample_weight=WEIGHTS),
    "kmeans-float32": lambda: fit_kmeans(gc.KMeans(7, random_state=0), WIDE.astype(np.float32)),
    "kmeans-cosine": lambda: fit_kmeans(gc.KMeans(5, metric="cosine", random_state=0), WIDE),
    "kmeans-manhattan": lambda: fit_kmeans(gc.KMeans(5, metric="manhattan", random_state=0), X),
    "kmeans-sparse": lambda: fit_kmeans(
        gc.KMeans(5, random_state=0), sparse.csr_array(WIDE * (WIDE > 2))
    ),
    "minibatch": lambda: fit_kmeans(
        gc.MiniBatchKMeans(3, batch_size=128, max_iter=3, reassignment_ratio=0, random_state=0), X
    ),
    "dbscan": lambda: fit_dbscan(X),
    "hdbscan": lambda: fit_hdbscan(X),
    "hdbscan-duplicates": lambda: fit_hdbscan(DUPLICATED),
    "mean-shift": lambda: get_attributes(gc.MeanShift(bandwidth=0.9).fit(X), "cluster_centers_"),
    "ward": lambda: fit_hierarchy("ward", X),
    "single": lambda: fit_hierarchy("single", X),
    "single-connectivity": lambda: fit_hierarchy(
        "single", X, connectivity=sparse.eye(len(X), k=1, format="csr")
    ),
    "neighbors": compute_neighbors,
}
ROUNDED_CASES = {
    "average": lambda: fit_hierarchy("average", X),
    "complete": lambda: fit_hierarchy("complete", X),
    "birch": lambda: get_attributes(gc.Birch(threshold=0.4).fit(X), "subcluster_centers_"),
    "spectral": lambda: get_attributes(
        gc.SpectralClustering(4, gamma=0.2, n_init=2, random_state=0).fit(SEPARATED)
    ),
    "affinity-propagation": lambda: get_attributes(
        gc.AffinityPropagation(damping=0.7, random_state=0).fit(SEPARATED), "n_iter_"
    ),
    "distances": lambda: {"distances": metrics.pairwise_distances(QUERIES[:10], X[:50])},
    "scores": compute_scores,
}
"""Their floats may differ in the last bits between machines. Their integers may not."""
CASES = BITWISE_CASES | ROUNDED_CASES


def compute_results(case):
    return {name: np.asarray(to_numpy(value)) for name, value in CASES[case]().items()}


if __name__ == "__main__":
    RESULT_DIRECTORY.mkdir(exist_ok=True)
    for case in CASES:
        if not (path := RESULT_DIRECTORY / f"{case}.npz").exists():
            np.savez_compressed(path, **compute_results(case))
