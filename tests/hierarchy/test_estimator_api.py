"""The scikit-learn API, input validation and dendrograms of the hierarchical estimators."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.exceptions import NotFittedError

from gpucluster import AgglomerativeClustering, Birch, FeatureAgglomeration, KMeans, cluster
from gpucluster.plots import plot_dendrogram
from tests.support.datasets import make_data

MODELS = AgglomerativeClustering, Birch, FeatureAgglomeration
each_model = pytest.mark.parametrize("estimator_class", MODELS)
X = make_data("normal", 40, 5)
CHAIN = sparse.eye_array(40, k=1)


@each_model
def test_data_frame_feature_names_are_preserved(estimator_class):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcde"))
    model = estimator_class().fit(frame)
    assert_array_equal(model.feature_names_in_, frame.columns)
    assert_array_equal(model.labels_, estimator_class().fit(X).labels_)
    if estimator_class is not AgglomerativeClustering:
        actual = model.set_output(transform="pandas").transform(frame)
        assert list(actual.columns) == list(model.get_feature_names_out())


def fit_and_collect_outputs(model, rows):
    if isinstance(model, Birch):
        model.partial_fit(rows)
        return model.labels_, model.subcluster_labels_, model.predict(rows), model.transform(rows)
    outputs = model.fit(rows).labels_, model.children_, model.cut(3)
    if isinstance(model, FeatureAgglomeration):
        return *outputs, model.inverse_transform(model.transform(rows))
    return *outputs, cluster.ward_tree(rows, connectivity=CHAIN)[3]


@each_model
def test_tensor_input_gives_tensor_output(estimator_class, device):
    torch = pytest.importorskip("torch")
    tensor_device = "cuda" if device == "cuda" else "cpu"
    rows = torch.tensor(X, dtype=torch.bfloat16, device=tensor_device, requires_grad=True)
    expected = fit_and_collect_outputs(estimator_class(), rows.detach().float().cpu().numpy())
    for actual, expected_output in zip(
        fit_and_collect_outputs(estimator_class(), rows), expected, strict=True
    ):
        assert actual.device == rows.device
        assert_array_equal(actual.cpu().numpy(), expected_output)


@pytest.mark.cuda_path
@each_model
def test_device_arrays_give_device_arrays_and_host_pickles(estimator_class):
    import cupy

    model = estimator_class()
    rows = X.astype(np.float16)
    for actual, expected_output in zip(
        fit_and_collect_outputs(model, cupy.asarray(rows)),
        fit_and_collect_outputs(estimator_class(), rows),
        strict=True,
    ):
        assert_array_equal(actual.get(), expected_output)
    assert type(pickle.loads(pickle.dumps(model)).labels_) is np.ndarray


@pytest.mark.cuda_path
def test_connectivity_can_be_device_array():
    import cupy

    graph = cupy.asarray(CHAIN.toarray())
    model = AgglomerativeClustering(4, connectivity=graph).fit(cupy.asarray(X))
    assert np.count_nonzero(np.diff(model.labels_.get())) == 3
    assert type(pickle.loads(pickle.dumps(model)).linkage_matrix_) is np.ndarray


@pytest.mark.parametrize(
    "estimator_class, options",
    [
        (Birch, {}),
        (AgglomerativeClustering, {"linkage": "single"}),
        (AgglomerativeClustering, {"connectivity": CHAIN}),
    ],
)
def test_read_only_fit_shows_progress_bar_if_verbose(estimator_class, options, capsys):
    rows = X.copy()
    rows.setflags(write=False)
    estimator_class(**options).fit(rows)
    assert capsys.readouterr() == ("", "")
    estimator_class(verbose=1, **options).fit(rows)
    assert ("40/40" if estimator_class is Birch else "39/39") in capsys.readouterr().err


def replace_one_row(value):
    return np.vstack([X[1:], np.full(5, value)])


SINGLE = {"linkage": "single"}
PRECOMPUTED = {"linkage": "average", "metric": "precomputed"}


@pytest.mark.parametrize(
    "rows, options, message",
    [
        (replace_one_row(np.nan), {}, "X contains NaN"),
        (replace_one_row(np.nan), {"connectivity": CHAIN}, "X contains NaN"),
        (replace_one_row(np.inf), SINGLE, "X contains infinity"),
        (replace_one_row(0), {"metric": "cosine", **SINGLE}, "zero vectors"),
        (replace_one_row(1), {"metric": "correlation", **SINGLE}, "constant rows"),
        (replace_one_row(1), {"metric": "correlation", "linkage": "average"}, "constant rows"),
        ([[-1.5e308], [1.5e308]], {}, "maximum of its dtype"),
        (X[:1], {}, "1 sample"),
        (X[:, 0], {}, "Expected 2D array"),
        (sparse.csr_array(X), {}, "X is sparse"),
        (X, {"n_clusters": 41}, "more clusters than samples"),
        (X, {"n_clusters": None}, "Exactly one"),
        (X, {"distance_threshold": 1}, "Exactly one"),
        (X, {"n_clusters": None, "distance_threshold": 1, "compute_full_tree": False}, "full_tree"),
        (X, {"metric": "cosine"}, "Ward can only"),
        (X, {"linkage": "median"}, "linkage"),
        (X, {"metric": lambda rows: rows, **SINGLE}, "square matrix"),
        (X, {"connectivity": np.eye(5)}, "Wrong shape"),
        (X, {"connectivity": CHAIN * np.nan}, "connectivity contains NaN"),
        (X, PRECOMPUTED, "must be square"),
        (-np.ones((4, 4)), PRECOMPUTED, "Negative"),
        (np.full((4, 4), np.nan), PRECOMPUTED, "NaN"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(rows, options, message):
    model = AgglomerativeClustering(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(rows)
    with pytest.raises(NotFittedError):
        model.cut(2)


@pytest.mark.cpu_only
def test_invalid_cut_linkage_and_plot_arguments_raise():
    model = AgglomerativeClustering().fit(X)
    for call, message in [
        (lambda: model.cut(), "exactly one"),
        (lambda: model.cut(2, distance=1), "exactly one"),
        (lambda: model.cut(0), "positive integer"),
        (lambda: model.cut(41), "more clusters"),
        (lambda: model.cut(distance=np.nan), "must be a number >= 0"),
        (lambda: cluster.linkage(X, "centroid"), "Unknown linkage"),
        (lambda: cluster.linkage(X, metric="nearby"), "metric must be"),
        (lambda: cluster.linkage(np.ones(4)), "number of pairs"),
        (lambda: cluster.linkage([1, -1, 1], "ward"), "Negative values"),
        (lambda: cluster.linkage([1, np.nan, 1], "ward"), "contains NaN"),
        (lambda: cluster.linkage([0, 1.7e308, 1.7e308], "ward"), "overflow"),
        (lambda: cluster.linkage(np.ones(0), "ward"), "minimum of 2"),
        (lambda: cluster.ward_tree(X, connectivity=CHAIN, n_clusters=41), "more clusters"),
        (lambda: plot_dendrogram(model, leaves=1), "leaves"),
        (lambda: plot_dendrogram(model, labels="ab"), "each of the 40"),
        (lambda: plot_dendrogram(X), "4 finite columns"),
        (lambda: plot_dendrogram([[0, 2, 1, 2]]), "after it is made"),
        (lambda: plot_dendrogram(KMeans(2).fit(X)), "no linkage_matrix_"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.cpu_only
def test_ward_tree_accepts_1d_input_and_warns_without_connectivity():
    with pytest.warns(UserWarning, match="built in full"):
        children, *rest = cluster.ward_tree([0.0, 5.0, 1.0], n_clusters=2)
    assert (children.tolist(), rest) == ([[0, 2], [1, 3]], [1, 3, None])


def draw_dendrogram(hierarchy, **options):
    ax = plot_dendrogram(hierarchy, ax=Figure().subplots(), **options)
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.get_xticklabels()], ax.collections[0]


@pytest.mark.cpu_only
def test_dendrogram_matches_scipy_and_colors_clusters():
    model = AgglomerativeClustering(3).fit(X)
    names = [f"${i}\\bad{{$" for i in range(40)]
    for n_leaves in 25, 40:
        options = {"truncate_mode": "lastp", "no_plot": True, "labels": names}
        expected = hierarchy.dendrogram(model.linkage_matrix_, n_leaves, **options)
        texts, lines = draw_dendrogram(model, leaves=n_leaves, labels=names)
        assert texts == expected["ivl"]
        merge_heights = [line[1, 1] for line in lines.get_segments()[n_leaves:]]
        assert merge_heights == sorted(heights[1] for heights in expected["dcoord"])
    colors = lines.get_colors()[:40]
    assert len(np.unique(colors, axis=0)) == 3
    assert len(np.unique(np.c_[colors, model.labels_[expected["leaves"]]], axis=0)) == 3


@pytest.mark.cpu_only
def test_dendrogram_truncates_million_row_chain():
    rows = np.arange(1e6)[:, None] ** 2
    texts, _ = draw_dendrogram(AgglomerativeClustering(linkage="single").fit(rows), leaves=3)
    assert texts == ["999999", "999998", "(999,998)"]
