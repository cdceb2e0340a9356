"""The data, labels and errors of the functions in `gpucluster.plots`."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import PCA

import gpucluster
from gpucluster.metrics import Contingency, silhouette_samples, silhouette_score
from tests.support.datasets import make_data, make_uniform_blobs

pyplot = pytest.importorskip("matplotlib.pyplot")
plots = gpucluster.plots

X, GROUP = make_uniform_blobs(0, [[0, 0], [9, 0], [0, 9]], [20, 30, 40], 2)


@pytest.fixture(autouse=True)
def render_figures():
    """Render and close every figure after the test, to detect errors at draw time."""
    pyplot.switch_backend("agg")
    yield
    try:
        for number in pyplot.get_fignums():
            pyplot.figure(number).savefig(io.BytesIO(), dpi=30)
    finally:
        pyplot.close("all")


def get_texts(labels):
    return [label.get_text() for label in labels]


def get_scatter_data(ax):
    return ax.collections[0].get_offsets().data, ax.collections[0].get_facecolors()


def test_silhouette_profiles_match_scatter_and_mark_mean():
    labels = np.where(np.arange(90) < 6, -1, GROUP)
    is_clustered = labels >= 0
    axes = pyplot.subplots(1, 2)[1]
    profiles, scatter = plots.plot_silhouette(X, labels, ax=axes, metric="manhattan")
    assert [profiles, scatter] == list(axes)
    values = silhouette_samples(X[is_clustered], labels[is_clustered], metric="manhattan")
    assert profiles.lines[0].get_xdata()[0] == pytest.approx(values.mean())
    assert "without 6 rows of noise" in profiles.get_title()
    xy, colors = get_scatter_data(scatter)
    plotted_labels = labels[cdist(xy, X).argmin(axis=1)]
    assert (plotted_labels[:6] == -1).all()  # noise is drawn first, below the clusters
    assert np.ptp(colors[:6, :3]) == 0
    polygons = profiles.collections[0]
    for code, (path, color) in enumerate(
        zip(polygons.get_paths(), polygons.get_facecolors(), strict=True)
    ):
        assert (colors[plotted_labels == code] == color).all()
        assert_allclose(
            path.vertices[1:-2:2, 0], np.sort(values[labels[is_clustered] == code])[::-1]
        )


def test_silhouette_accepts_values_precomputed_distances_and_single_axes():
    (ax,) = plots.plot_silhouette(X, GROUP, values=np.full(90, 0.5), ax=pyplot.gca())
    assert "0.500" in ax.get_title()
    (ax,) = plots.plot_silhouette(cdist(X, X), GROUP, metric="precomputed")
    assert f"{silhouette_score(X, GROUP):.3f}" in ax.get_title()


@pytest.mark.parametrize(
    "pairs_per_second, title_fragment", [(1e6, "each against all 2,000"), (4e5, "of 2,000")]
)
def test_sampled_silhouette_reports_sampling_and_keeps_small_clusters(
    pairs_per_second, title_fragment, monkeypatch
):
    monkeypatch.setattr(
        "gpucluster.plots._silhouette.estimate_pairs_per_second", lambda X, metric: pairs_per_second
    )
    monkeypatch.setattr("gpucluster.plots._silhouette.MIN_SAMPLE_SIZE", 200)
    data, labels = make_uniform_blobs(0, [[0, 0], [5, 0], [0, 5], [9, 9]], [1700, 296, 3, 1], 2)
    ax = plots.plot_silhouette(data, labels)[0]
    assert title_fragment in ax.get_title()
    assert len(ax.collections[0].get_paths()) == 4
    assert ax.lines[0].get_xdata()[0] == pytest.approx(silhouette_score(data, labels), abs=0.04)


@pytest.mark.cpu_only
def test_host_metric_is_sampled_at_smaller_size():
    data, labels = make_uniform_blobs(0, [[0, 0], [5, 0]], 5000, 2)
    assert "each against" in plots.plot_silhouette(data, labels, metric="canberra")[0].get_title()


@pytest.mark.cpu_only
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("n_features", [3, 40])
def test_high_dimensional_data_is_projected_by_pca(n_features, convert):
    data = make_data("normal", 80, n_features) * 0.7 ** np.arange(n_features) + 50
    ax = plots.plot_clusters(convert(data), np.arange(80) % 2)
    pca = PCA(2).fit(data)
    assert_allclose(
        np.sort(pdist(get_scatter_data(ax)[0])), np.sort(pdist(pca.transform(data))), atol=1e-6
    )
    assert f"{pca.explained_variance_ratio_[0]:.0%}" in ax.get_xlabel()


@pytest.mark.cpu_only
@pytest.mark.parametrize("data", [X[:, :1], np.ones((90, 3)), np.zeros((30_000, 2)), X[:1]])
def test_degenerate_data_gives_finite_coordinates(data):
    xy, _ = get_scatter_data(plots.plot_clusters(data, np.arange(len(data)) % 2))
    assert len(xy) > 0
    assert np.isfinite(xy).all()


@pytest.mark.cpu_only
def test_subsampled_scatter_keeps_outliers_and_colors():
    labels = np.arange(300_000) % 50
    data = make_data("normal", 300_000, 2) + 5 * np.column_stack(np.divmod(labels, 7))
    data[77] = 1e4
    ax = plots.plot_clusters(data, labels)
    xy, colors = get_scatter_data(ax)
    assert 20_000 < len(xy) < 70_000
    assert xy.max() == 1e4
    assert len(np.unique(colors, axis=0)) == len(ax.texts) == 50


def test_heat_map_puts_matches_on_diagonal_and_noise_last():
    labels_true = list("aaabbbbcc")
    labels_pred = [5, 5, -1, 2, 2, 2, 5, 3, 3]
    for arguments in (labels_true, labels_pred), (Contingency(labels_true, labels_pred),):
        ax = plots.plot_contingency(*arguments)
        assert_array_equal(
            ax.images[0].get_array().data, [[2, 0, 0, 1], [1, 3, 0, 0], [0, 0, 2, 0]]
        )
        assert get_texts(ax.get_xticklabels()) == ["5", "2", "3", "-1"]
        assert sorted(get_texts(ax.texts)) == ["1", "1", "2", "2", "3"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("noise, other", [(-1.0, 2.0), ("a" * 30, "b")])
def test_noise_is_last_column_for_any_label_format(noise, other):
    label = -1 if noise == -1 else noise
    ax = plots.plot_contingency([0, 0, 1], [noise, noise, other], noise_label=label)
    assert get_texts(ax.get_xticklabels())[0] == str(other)


@pytest.mark.cpu_only
def test_heat_map_merges_smallest_of_many_labels():
    ax = plots.plot_contingency(np.arange(9000) % 3000, np.arange(9000) % 70)
    assert ax.images[0].get_array().shape == (61, 61)
    assert ax.images[0].get_array().sum() == 9000
    assert get_texts(ax.get_yticklabels())[-1] == "2,940 more"


@pytest.mark.cpu_only
def test_labels_are_not_parsed_as_math():
    names = np.array([r"$\oops$", "$5 to $10", "_hidden"])
    frame = pytest.importorskip("pandas").DataFrame(X, columns=names[:2])
    profiles, scatter = plots.plot_silhouette(frame, names[GROUP])
    heat_map = plots.plot_contingency(names[GROUP], names[GROUP])
    for labels in profiles.get_yticklabels(), scatter.texts, heat_map.get_xticklabels():
        assert get_texts(labels) == sorted(names)
        assert not any(label.get_parse_math() for label in labels)
    assert scatter.get_xlabel() == names[0]


def test_score_curves_match_table():
    result = gpucluster.choose_k(X, range(1, 6), silhouette_rows=50, verbose=0)
    axes = result.plot()
    names = "silhouette", "inertia", "calinski_harabasz", "davies_bouldin"
    for ax, name in zip(axes, names, strict=True):
        assert_array_equal(ax.lines[0].get_xydata().T, [result.table["k"], result.table[name]])
        assert ax.lines[1].get_xdata()[0] == 3
    assert "sampled" in get_texts(axes[0].get_legend().texts)[1]
    assert len(result.plot(ax=pyplot.subplots()[1])) == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: plots.plot_clusters(X, GROUP[1:]), "X has 90 rows and labels has 89"),
        (lambda: plots.plot_clusters(X * np.nan, GROUP), "NaN"),
        (lambda: plots.plot_clusters(X, GROUP, ax=3), "ax must be"),
        (lambda: plots.plot_silhouette(X, GROUP * 0), "single cluster"),
        (lambda: plots.plot_silhouette(X, GROUP, values=[0.5]), "values must"),
        (lambda: plots.plot_contingency([], []), "no labels"),
    ],
)
def test_invalid_input_raises_and_opens_no_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("n_copies", [1, 50])
def test_k_distances_match_reference_and_report_core_fraction(n_copies):
    data = np.tile(X, (n_copies, 1))
    k = 4 * n_copies
    ax = plots.plot_k_distances(data, k, eps=0.8, metric="manhattan")
    quantiles, actual = ax.lines[0].get_data()
    expected = np.sort(np.sort(cdist(X, X, "cityblock"))[:, 3]).repeat(n_copies)
    assert_allclose(actual, expected[np.rint(quantiles * len(data)).astype(int) - 1])
    core_indices = gpucluster.cluster.dbscan(data, 0.8, min_samples=k, p=1)[0]
    assert f"{len(core_indices) / len(data):.1%} core" in get_texts(ax.get_legend().get_texts())[0]
    with pytest.raises(ValueError, match="min_samples"):
        plots.plot_k_distances(X, 91)


def test_k_distance_axis_limits_ignore_outlier():
    line = np.append(np.arange(200.0), 1e6)[:, None]
    assert plots.plot_k_distances(line, 2).get_ylim() == (0, 2)
    assert plots.plot_k_distances(line, 2, eps=5).get_ylim() == (0, 10)
