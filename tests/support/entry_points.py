"""One small call of each public entry point that chooses a device."""

import numpy as np
from matplotlib.figure import Figure

import gpucluster as gc
from gpucluster import cluster, dispatch, metrics, plots
from gpucluster.backend.cpu.backend import CpuBackend
from gpucluster.selection import scoring

LABELS = np.arange(60) % 2
X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32) + 3 * LABELS[:, None].astype(
    "f"
)
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)

ESTIMATORS = [
    gc.KMeans(2, random_state=0),
    gc.MiniBatchKMeans(2, max_iter=2, random_state=0),
    gc.DBSCAN(1.5),
    gc.HDBSCAN(),
    gc.MeanShift(bandwidth=3),
    gc.AgglomerativeClustering(),
    gc.AgglomerativeClustering(linkage="average"),
    gc.FeatureAgglomeration(),
    gc.Birch(n_clusters=2),
    gc.SpectralClustering(2, gamma=0.1, n_init=1, random_state=0),
    gc.AffinityPropagation(random_state=0),
    gc.VectorQuantizer(4, random_state=0),
]


def make_estimator_call(template):
    def fit_and_predict(rows):
        model = type(template)(**template.get_params()).fit(rows)
        methods = [name for name in ("predict", "transform", "score") if hasattr(model, name)]
        return [getattr(model, "labels_", None), *(getattr(model, name)(rows) for name in methods)]

    return fit_and_predict


def make_axes():
    return Figure().add_subplot()


ENTRY_POINTS = {
    **{repr(template): make_estimator_call(template) for template in ESTIMATORS},
    "partial_fit": lambda rows: gc.MiniBatchKMeans(2, random_state=0).partial_fit(rows).labels_,
    "kmeans_plusplus": lambda rows: cluster.kmeans_plusplus(rows, 2, random_state=0),
    "estimate_bandwidth": cluster.estimate_bandwidth,
    "get_bin_seeds": lambda rows: cluster.get_bin_seeds(rows, 3),
    "linkage": cluster.linkage,
    "ward_tree": lambda rows: cluster.ward_tree(rows)[0],
    "pairwise_distances": metrics.pairwise_distances,
    "argmin": lambda rows: metrics.pairwise_distances_argmin_min(rows, rows),
    "kneighbors": gc.kneighbors,
    "silhouette_score": lambda rows: metrics.silhouette_score(rows, LABELS),
    "silhouette_samples": lambda rows: metrics.silhouette_samples(rows, LABELS),
    "davies_bouldin_score": lambda rows: metrics.davies_bouldin_score(rows, LABELS),
    "quick_scores": lambda rows: scoring.estimate_scores(rows, LABELS)["silhouette"],
    "cluster_means": lambda rows: scoring.compute_cluster_means(rows, LABELS),
    "choose_k": lambda rows: gc.choose_k(rows, [2, 3], verbose=0).labels,
    "plot_silhouette": lambda rows: bool(plots.plot_silhouette(rows, LABELS, ax=make_axes())),
    "plot_k_distances": lambda rows: bool(plots.plot_k_distances(rows, ax=make_axes())),
    "adjusted_rand_score": lambda _: metrics.adjusted_rand_score(LABELS, LABELS),
    "quantize_image": lambda _: gc.quantize_image(IMAGE, 4, random_state=0).codes,
    "quantize_audio": lambda _: gc.quantize_audio(X[:, 0] / 10, 4, random_state=0).codes,
}


def record_backends(monkeypatch):
    """Return a list that receives the name of each backend that is activated from now on."""
    from gpucluster.backend.cuda.backend import CudaBackend

    names = []

    def wrap_method(activate):
        return lambda backend: names.append(backend.name) or activate(backend)

    dispatch.get_backend("cuda")  # its constructor activates it too
    for backend_class in CpuBackend, CudaBackend:
        monkeypatch.setattr(
            backend_class, "activate_device", wrap_method(backend_class.activate_device)
        )
    return names
