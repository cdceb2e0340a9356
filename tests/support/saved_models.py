"""A fitted model of each estimator, and the collection of its attributes and method results.

`python -m tests.support.saved_models` adds a saved model and a pickle for each case that has
none. Existing files represent models that users have saved, and are never rewritten.
"""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse

import gpucluster as gc
from gpucluster.backend.interop import to_numpy

MODEL_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version-1"
PICKLE_DIRECTORY = MODEL_DIRECTORY.with_name("pickles")


def make_rows(seed, n=48):
    random_state = np.random.RandomState(seed)
    return (
        random_state.randint(-8, 9, (n, 3)) / 8
        + 4 * np.eye(3)[random_state.randint(3, size=n)]
        + 1.5
    )


X = make_rows(0)
X_NEW = make_rows(1, 30)
CHAIN_CONNECTIVITY = sparse.eye(len(X), k=1, format="csr")


def insert_non_finite_values(X):
    X = X.copy()
    X[3, 0] = np.nan
    X[7, 1] = np.inf
    return X


ESTIMATORS = {
    "KMeans": lambda: gc.KMeans(3, random_state=0),
    "MiniBatchKMeans": lambda: gc.MiniBatchKMeans(3, max_iter=2, random_state=0),
    "DBSCAN": lambda: gc.DBSCAN(0.8, min_samples=3),
    "HDBSCAN": lambda: gc.HDBSCAN(4, store_centers="both", gen_min_span_tree=True),
    "MeanShift": lambda: gc.MeanShift(bandwidth=2.0),
    "AgglomerativeClustering": lambda: gc.AgglomerativeClustering(3, compute_distances=True),
    "FeatureAgglomeration": lambda: gc.FeatureAgglomeration(2),
    "Birch": lambda: gc.Birch(threshold=0.3, branching_factor=3),
    "SpectralClustering": lambda: gc.SpectralClustering(3, gamma=0.25, n_init=1, random_state=0),
    "AffinityPropagation": lambda: gc.AffinityPropagation(damping=0.7, random_state=0),
    "VectorQuantizer": lambda: gc.VectorQuantizer(4, random_state=0),
}
CASES = {name: lambda make=make: make().fit(X) for name, make in ESTIMATORS.items()} | {
    "MiniBatchKMeans-stream": lambda: gc.MiniBatchKMeans(
        6, metric="cosine", reassignment_ratio=0.9, random_state=np.random.RandomState(0)
    ).partial_fit(X),
    "DBSCAN-sparse": lambda: gc.DBSCAN(0.8, min_samples=3).fit(sparse.csr_array(X)),
    "DBSCAN-estimated": lambda: gc.DBSCAN(0.5, min_samples=3, metric="mahalanobis").fit(X),
    "HDBSCAN-gaps": lambda: gc.HDBSCAN(4, metric="p", metric_params={"p": np.inf}).fit(
        insert_non_finite_values(X)
    ),
    "AgglomerativeClustering-single": lambda: gc.AgglomerativeClustering(
        None, linkage="single", distance_threshold=np.float32(1.5)
    ).fit(X),
    "AgglomerativeClustering-graph": lambda: gc.AgglomerativeClustering(
        5, linkage="single", connectivity=CHAIN_CONNECTIVITY, compute_full_tree=False
    ).fit(X),
    "Birch-nested": lambda: gc.Birch(threshold=0.2, n_clusters=gc.KMeans(3, random_state=0)).fit(
        X.astype(np.float32)
    ),
    "SpectralClustering-graph": lambda: gc.SpectralClustering(
        3, affinity="nearest_neighbors", n_neighbors=20, n_init=1, random_state=0
    ).fit(X),
}


def to_dense_array(value):
    value = to_numpy(value)
    return value.toarray() if sparse.issparse(value) else np.array(value)


def iterate_subclusters(node):
    """Yield a row for each entry of Birch's CF tree, depth first."""
    for entry in node.subclusters_:
        yield [entry.n_samples_, entry.radius, node.is_leaf, *entry.centroid_]
        if entry.child_:
            yield from iterate_subclusters(entry.child_)


def get_fitted_attributes(model):
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    names += ["affinity_matrix_"] * isinstance(model, gc.SpectralClustering)
    attributes = {
        n: to_dense_array(getattr(model, n)) for n in names if n not in ("root_", "dummy_leaf_")
    }
    if hasattr(model, "root_"):
        attributes["root_"] = np.array(list(iterate_subclusters(model.root_)))
        leaf = model.dummy_leaf_
        leaves = []
        while leaf := leaf.next_leaf_:
            leaves.append([len(leaf.prev_leaf_.subclusters_), *leaf.centroids_[0]])
        attributes["dummy_leaf_"] = np.array(leaves)
    return attributes


def collect_outputs(model, queries=X_NEW):
    """Return every fitted attribute and the result of every method, as NumPy arrays."""
    calls = {
        "predict": lambda: model.predict(queries),
        "transform": lambda: model.transform(queries),
        "score": lambda: model.score(queries),
        "inverse_transform": lambda: model.inverse_transform(model.transform(queries)),
        "get_feature_names_out": lambda: model.get_feature_names_out().astype(str),
        "cut": lambda: model.cut(min(9, len(model.labels_))),
        "dbscan_clustering": lambda: model.dbscan_clustering(1.0, 2),
        "encode": lambda: model.encode(queries),
        "decode": lambda: model.decode([1, 0]),
    }
    outputs = get_fitted_attributes(model)
    outputs |= {
        name: to_dense_array(call()) for name, call in calls.items() if hasattr(model, name)
    }
    if hasattr(model, "partial_fit"):
        model = copy.deepcopy(model, {id(getattr(model, "labels_", None)): None})
        for batch in queries, queries, queries:
            model.partial_fit(batch)
        outputs |= {
            f"continued {name}": value for name, value in get_fitted_attributes(model).items()
        }
    return outputs


def write_pickle(model, path):
    """Store the model twice: as fitted, and with the state that its methods cache on first use."""
    used_model = copy.deepcopy(model)
    collect_outputs(used_model)
    path.write_bytes(pickle.dumps({"fitted": model, "used": used_model}))


if __name__ == "__main__":
    warnings.simplefilter("error")
    MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    PICKLE_DIRECTORY.mkdir(exist_ok=True)
    for case, fit in CASES.items():
        if not (path := MODEL_DIRECTORY / f"{case}.gpucluster").exists():
            fitted = fit()
            gc.save(fitted, path, extras={"case": case})
            np.savez_compressed(path.with_suffix(".npz"), **collect_outputs(fitted))
        if not (path := PICKLE_DIRECTORY / f"{case}.pickle").exists():
            write_pickle(fit(), path)
