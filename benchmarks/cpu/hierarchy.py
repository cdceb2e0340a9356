"""CPU benchmarks of hierarchical clustering and Birch."""

import importlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.cpu.common import pair_with_sklearn
from benchmarks.harness.model import (
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    Suite,
)


def prepare_ward(case: Case, inputs: Inputs) -> Call:
    """The time includes the labels, which the baseline does not compute."""
    from gpucluster.cluster import AgglomerativeClustering

    model = AgglomerativeClustering(case.k, device="cpu")
    return lambda: {"merges": model.fit(inputs.X).linkage_matrix_}


def prepare_fastcluster_ward(case: Case, inputs: Inputs) -> Call:
    import fastcluster

    return lambda: {"merges": fastcluster.linkage_vector(inputs.X, "ward")}


def verify_ward_heights(case: Case, inputs: Inputs, output: Output) -> float:
    """Check that half the sum of squared heights below a cut equals the inertia at that cut."""
    from scipy.cluster.hierarchy import fcluster

    merges = output["merges"]
    X = inputs.X.astype(np.float64)
    X -= X.mean(axis=0)
    for n_clusters in 1, case.k, case.n_samples // 4:
        labels = fcluster(merges, merges[-n_clusters, 2], "distance") - 1
        sizes = np.bincount(labels)
        means = np.stack([np.bincount(labels, column) / sizes for column in X.T], axis=1)
        actual = np.square(merges[: case.n_samples - len(sizes), 2]).sum() / 2
        expected = np.square(X - means[labels]).sum()
        if not math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-18 * np.square(X).sum()):
            raise InvalidOutputError(
                "the heights below a cut do not match the inertia of its clusters"
            )
    return float(merges[:, 2].sum())


_WARD_CASES = [
    Case("uniform", 5000, 2, 10, F64),
    Case("photo", 5000, 3, 10, F64),
    Case("uniform", 5000, 8, 10, F64),
    Case("uniform", 5000, 16, 10, F64),
    Case("photo", 5000, 27, 10, F64),
    Case("blobs", 5000, 64, 10),
    Case("uniform", 5000, 128, 10, F64),
    Case("photo", 5000, 784, 10, F64),
    Case("uniform", 20_000, 2, 10, F64),
    Case("skewed", 20_000, 8, 10, F64),
    Case("duplicates", 20_000, 10, 10),
    Case("uniform", 20_000, 16, 10),
    Case("letter", 20_000, 16, 26, F64),
    Case("shuttle", 20_000, 9, 7, F64),
    Case("crime", 30_000, 2, 50, F64),
    Case("birch1", 30_000, 2, 30, F64),
    Case("lidar", 30_000, 3, 50, F64),
]
_WARD_TARGET_CASES = [replace(case, target_speedup=10) for case in _WARD_CASES]
_CHAIN_CASE = Case("chain", 20_000, 2, 10, F64)
_WARD_IMPLEMENTATION = Implementation("gpucluster", prepare_ward)


def prepare_single_linkage(case: Case, inputs: Inputs) -> Call:
    from gpucluster import AgglomerativeClustering

    model = AgglomerativeClustering(case.k, linkage="single", compute_distances=True, device="cpu")
    return lambda: {"heights": model.fit(inputs.X).distances_}


def prepare_quitefastmst(case: Case, inputs: Inputs) -> Call:
    """The time covers the sorted spanning tree, without a dendrogram or labels."""
    import quitefastmst

    algorithm = (
        "brute" if case.dataset == "uniform" and case.n_features > 8 else "auto"
    )  # whichever is faster
    return lambda: {"heights": quitefastmst.mst_euclid(inputs.X, algorithm=algorithm)[0]}


def verify_sorted_heights(case: Case, inputs: Inputs, output: Output) -> float:
    heights = np.asarray(output["heights"], np.float64)
    if heights.shape != (case.n_samples - 1,) or not (np.diff(heights) >= 0).all():
        raise InvalidOutputError("heights of the wrong shape, or not ascending")
    return float(heights.sum())


def prepare_birch(library: str, case: Case, inputs: Inputs) -> Call:
    options: dict[str, Any] = {"device": "cpu"} if library == "gpucluster" else {}
    factory = importlib.import_module(f"{library}.cluster").Birch
    model = factory(threshold=case.radius, n_clusters=case.k, **options)
    if case.dataset == "lidar":  # on uncentered coordinates, rounding changes sklearn's result
        inputs.X[:] -= inputs.X.mean(axis=0)
    if library == "gpucluster":  # the warm-up subsample does not compile the tree search
        model.fit(inputs.X)
    return lambda: {"model": model.fit(inputs.X)}


def verify_subclusters(case: Case, inputs: Inputs, output: Output) -> float:
    """Check the labels of sampled rows; return their mean distance to the nearest subcluster."""
    model = output["model"]
    rows = np.linspace(0, case.n_samples - 1, min(case.n_samples, 2000)).astype(int)
    distances = cdist(inputs.X[rows], model.subcluster_centers_)
    min_distances = distances.min(axis=1)
    has_same_label = model.labels_[rows, None] == model.subcluster_labels_
    if (
        not np.where(has_same_label, distances, np.inf).min(axis=1).sum()
        <= 1.01 * min_distances.sum()
    ):
        raise InvalidOutputError("rows do not have the label of their nearest subcluster")
    return float(min_distances.mean())


def _make_single_case(
    dataset: str, n_samples: int, n_features: int, dtype: str = "float32"
) -> Case:
    return Case(
        dataset, n_samples, n_features, 10, dtype, target_speedup=2, baseline_warm_up_rows=2000
    )


def _make_birch_case(
    dataset: str, n_samples: int, n_features: int, threshold: float, dtype: str = F64
) -> Case:
    return Case(
        dataset,
        n_samples,
        n_features,
        10,
        dtype,
        radius=threshold,
        target_speedup=20,
        baseline_warm_up_rows=2000,
    )


_MAX_VERIFIED_TERMS = 2**26  # larger merges are checked only through the sum of heights


def prepare_pairwise_linkage(case: Case, inputs: Inputs) -> Call:
    """The time includes the labels, which the baseline does not compute."""
    from gpucluster.cluster import AgglomerativeClustering

    model = AgglomerativeClustering(linkage=case.call, metric=case.metric, device="cpu")
    return lambda: {"merges": model.fit(inputs.X).linkage_matrix_}


def prepare_fastcluster_linkage(case: Case, inputs: Inputs) -> Call:
    import fastcluster

    return lambda: {"merges": fastcluster.linkage(inputs.X, case.call, case.metric)}


def verify_linkage_heights(case: Case, inputs: Inputs, output: Output) -> float:
    """Recompute sampled merge heights from the rows of both children; return the sum of heights."""
    from scipy.cluster.hierarchy import leaves_list
    from scipy.spatial.distance import cdist

    merges = output["merges"]
    n_samples = case.n_samples
    X = inputs.X[leaves_list(merges)].astype(np.float64)
    children = merges[:, :2].astype(int)
    sizes = np.append(np.ones(n_samples), merges[:, 3]).astype(int)
    offsets = np.zeros(2 * n_samples - 1, int)
    for merge in reversed(range(n_samples - 1)):
        offsets[children[merge]] = offsets[n_samples + merge] + [0, sizes[children[merge, 0]]]
    for merge in n_samples - 1 - np.unique(np.geomspace(1, n_samples - 1, 100).astype(int)):
        if sizes[children[merge]].prod() * case.n_features <= _MAX_VERIFIED_TERMS:
            child_rows = (
                X[offsets[child] : offsets[child] + sizes[child]] for child in children[merge]
            )
            distances = cdist(*child_rows, case.metric)
            expected = distances.mean() if case.call == "average" else distances.max()
            if not math.isclose(merges[merge, 2], expected, rel_tol=1e-9, abs_tol=1e-14):
                raise InvalidOutputError(
                    "a merge height differs from the linkage distance of its children"
                )
    return float(merges[:, 2].sum())


def _make_linkage_case(
    call: str, dataset: str, n_features: int, n_samples: int = 20_000, **options: Any
) -> Case:
    return Case(
        dataset,
        n_samples,
        n_features,
        0,
        **{"dtype": "float64", **options},
        call=call,
        baseline_warm_up_rows=500,
    )


_LINKAGE_IMPLEMENTATIONS = [
    Implementation("gpucluster", prepare_pairwise_linkage),
    Implementation("fastcluster", prepare_fastcluster_linkage, "fastcluster"),
]


SUITES = [
    Suite(
        "ward",
        "Ward's linkage",
        [replace(case, baseline_warm_up_rows=500) for case in (*_WARD_TARGET_CASES, _CHAIN_CASE)],
        [
            _WARD_IMPLEMENTATION,
            Implementation("fastcluster", prepare_fastcluster_ward, "fastcluster"),
        ],
        verify_ward_heights,
        cost_tolerance=0.01,  # tie-breaking differs between libraries
    ),
    Suite(
        "ward-large",
        "Ward's linkage of large inputs",
        [
            Case("uniform", 1_000_000, 3, 10, F64, max_seconds=20, max_megabytes=1000),
            Case("photo", 1_000_000, 3, 10, max_seconds=20, max_megabytes=1000),
            Case("lidar", 518_862, 3, 50, F64),
            Case("photo", 100_000, 27, 10),
        ],
        [_WARD_IMPLEMENTATION],
        verify_ward_heights,
    ),
    Suite(
        "single",
        "Single linkage",
        [
            _make_single_case("uniform", 1_000_000, 2, F64),
            _make_single_case("blobs", 1_000_000, 2),
            _make_single_case("skewed", 1_000_000, 2, F64),
            _make_single_case("duplicates", 100_000, 16),
            _make_single_case("photo", 100_000, 16),
            _make_single_case("blobs", 100_000, 16, F64),
            _make_single_case("uniform", 100_000, 16),
            _make_single_case("lidar", 500_000, 3, F64),
            _make_single_case("letter", 20_000, 16, F64),
        ],
        [
            Implementation("gpucluster", prepare_single_linkage),
            Implementation("quitefastmst", prepare_quitefastmst, "quitefastmst"),
        ],
        verify_sorted_heights,
    ),
    Suite(
        "birch",
        "Birch(threshold=r, n_clusters=k).fit",
        [
            _make_birch_case("blobs", 1_000_000, 2, 0.2),
            _make_birch_case("photo", 500_000, 3, 0.02, "float32"),
            _make_birch_case("uniform", 100_000, 8, 0.35),
            _make_birch_case("skewed", 200_000, 8, 4),
            _make_birch_case("duplicates", 100_000, 16, 0.5),
            _make_birch_case("photo", 100_000, 27, 0.3, "float32"),
            _make_birch_case("photo", 100_000, 192, 1.5),
            _make_birch_case("birch1", 100_000, 2, 10_000),
            _make_birch_case("lidar", 500_000, 3, 0.5),
        ],
        pair_with_sklearn(prepare_birch),
        verify_subclusters,
        cost_tolerance=0.05,
    ),
    Suite(
        "linkage",
        "Average and complete linkage without ties",
        [
            _make_linkage_case("average", "uniform", 2, target_speedup=3),
            _make_linkage_case("complete", "skewed", 8, target_speedup=3),
            _make_linkage_case("average", "blobs", 32, target_speedup=3, dtype="float32"),
            _make_linkage_case("average", "blobs", 32, target_speedup=3, metric="cosine"),
            _make_linkage_case("complete", "uniform", 64, target_speedup=3),
            _make_linkage_case("average", "uniform", 256, target_speedup=3),
        ],
        _LINKAGE_IMPLEMENTATIONS,
        verify_linkage_heights,
        cost_tolerance=1e-9,
    ),
    Suite(
        "tied-linkage",
        "Average and complete linkage with ties",
        [
            _make_linkage_case("complete", "birch1", 2, target_speedup=3),
            _make_linkage_case("average", "crime", 2, target_speedup=3),
            _make_linkage_case("average", "shuttle", 9, target_speedup=3, metric="cityblock"),
            _make_linkage_case("average", "letter", 16, target_speedup=3),
            _make_linkage_case("complete", "letter", 16, target_speedup=3),
            _make_linkage_case("average", "photo", 27, target_speedup=3),
            _make_linkage_case("complete", "photo", 192, target_speedup=3),
        ],
        _LINKAGE_IMPLEMENTATIONS,
        verify_linkage_heights,
        cost_tolerance=2e-3,  # tie-breaking differs between libraries
    ),
    Suite(
        "large-linkage",
        "Average and complete linkage where the distances would take 37 GiB",
        [
            _make_linkage_case(call, "uniform", 8, 100_000, max_megabytes=2000)
            for call in ("average", "complete")
        ],
        _LINKAGE_IMPLEMENTATIONS[:1],
        verify_linkage_heights,
    ),
]
