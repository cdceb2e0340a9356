"""`Contingency` and the scores that compare two labelings."""

import itertools
import pickle
from fractions import Fraction
from math import comb

import numpy as np
import pytest
import sklearn.metrics.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import metrics
from gpucluster.backend import compute_expected_mutual_info
from gpucluster.metrics import Contingency, contingency_matrix

SCORES_WITHOUT_OPTIONS = "rand adjusted_rand fowlkes_mallows mutual_info homogeneity completeness"
CALLS = [
    *((f"{name}_score", {}) for name in SCORES_WITHOUT_OPTIONS.split()),
    ("v_measure_score", {"beta": 2.5}),
    ("homogeneity_completeness_v_measure", {}),
    ("pair_confusion_matrix", {}),
    ("contingency_matrix", {}),
    ("contingency_matrix", {"eps": 0.5}),
    *(
        (f"{kind}_mutual_info_score", {"average_method": method})
        for kind in ("normalized", "adjusted")
        for method in ("arithmetic", "geometric", "min", "max")
    ),
]


def make_labelings(n, n_classes, n_clusters, seed=0):
    rng = np.random.default_rng([seed, n])
    labels_true = (n_classes * rng.random(n) ** 3).astype(int)
    return labels_true, np.where(
        rng.random(n) < 0.6, labels_true % n_clusters, rng.integers(0, n_clusters, n)
    )


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(
    "labels_true, labels_pred",
    [
        make_labelings(30, 3, 4),
        make_labelings(5000, 2, 2),
        make_labelings(3000, 400, 700),
        ([1], [2]),
        ([0, 0, 0], [4, 4, 4]),
        ([0, 0, 0, 0], [0, 1, 2, 3]),
        ([0, 1, 2, 3], [7, 7, 7, 7]),
        ([0, 0, 1, 1], [0, 1, 0, 1]),
        ([0, 0, 1, 1, 2], [5, 5, 3, 3, 9]),
        ([0, 0, 0, 1, 1, 1], [0, 0, 1, 2, 2, 3]),
    ],
)
def test_scores_match_sklearn(labels_true, labels_pred):
    for name, options in CALLS:
        actual, expected = (
            getattr(module, name)(labels_true, labels_pred, **options)
            for module in (metrics.cluster, sklearn.metrics.cluster)
        )
        assert type(actual) is type(expected), name
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-11, err_msg=name)


def test_empty_labelings_give_limit_scores():
    for name, options in CALLS:
        expected = 0 if name.startswith(("mutual", "fowlkes", "pair")) else 1
        assert np.all(np.equal(getattr(metrics, name)([], [], **options), expected)), name


def test_perfect_and_independent_labelings_score_exactly():
    labels_true = make_labelings(999, 40, 2)[0]
    same = Contingency(labels_true, -labels_true)
    finer = Contingency(labels_true, labels_true * 3 + np.arange(999) % 3)
    assert same.homogeneity_completeness_v_measure() == (1, 1, 1)
    assert same.normalized_mutual_info(average_method="geometric") == finer.homogeneity() == 1
    assert Contingency(np.arange(77) % 7, np.arange(77) % 11).mutual_info() == 0
    assert Contingency(labels_true, np.arange(999)).adjusted_mutual_info(average_method="min") == 0


@pytest.mark.cpu_only
def test_expected_mutual_info_is_mean_over_permutations():
    labels_true = np.repeat([0, 1, 2], [1, 2, 4])
    labels_pred = np.repeat([0, 1], [5, 2])
    shuffles = set(itertools.permutations(labels_pred))
    mean = np.mean([metrics.mutual_info_score(labels_true, shuffle) for shuffle in shuffles])
    assert compute_expected_mutual_info(
        np.bincount(labels_true), np.bincount(labels_pred)
    ) == pytest.approx(mean, 1e-13)


def iter_label_formats(codes):
    words = np.array(["", "ash", "b", "oak tree", "é"])
    yield from (words[codes], words[codes].tolist(), words.astype(object)[codes])
    yield from (words[:3].astype("S")[codes % 3], words.astype(np.dtypes.StringDType())[codes])
    yield np.array([-(2**63), -7, 0, 2**53 + 1, 2**53 + 2])[codes]
    yield np.array([0, 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64)[codes]
    yield np.array([-1.0, -0.0, 0.0, 3, 1e300])[codes]
    yield from (codes.astype(kind) for kind in ("i1", ">i4", "f2", "g", "?", "M8[D]"))
    yield from (np.repeat(codes, 2)[::2], tuple(codes.tolist()), codes[:, None])


def test_label_formats_match_sklearn():
    labels_true, labels_pred = make_labelings(200, 5, 3)
    for labels in iter_label_formats(labels_true):
        expected = sklearn.metrics.cluster.contingency_matrix(np.ravel(labels), labels_pred)
        assert_array_equal(contingency_matrix(labels, labels_pred), expected)
        assert_array_equal(Contingency(labels_pred, labels).clusters, np.unique(labels))


@pytest.mark.parametrize("library", ["pandas", "polars", "torch"])
def test_labels_from_other_libraries_match_arrays(library):
    module = pytest.importorskip(library)
    labels_true, labels_pred = make_labelings(200, 4, 3)
    words = np.array(["a", "b", "c", "d"])[labels_true].tolist()
    if library == "pandas":
        shuffled = module.Categorical(words, ["d", "unused", "a", "c", "b"])
        valid_labels = [
            shuffled,
            module.Series(shuffled),
            module.Series(words),
            module.array(labels_true),
        ]
        incomplete_labels = [
            module.Categorical(["a", None]),
            module.array([1, None]),
            module.array(["a", None]),
        ]
    elif library == "polars":
        valid_labels = [module.Series(words), module.Series(words, dtype=module.Categorical)]
        incomplete_labels = [module.Series(["a", None]), module.Series([1, None])]
    else:
        valid_labels = [module.tensor(labels_true)]
        incomplete_labels = [module.tensor([0, np.nan])]
    for labels in valid_labels:
        assert_array_equal(
            contingency_matrix(labels, labels_pred), contingency_matrix(labels_true, labels_pred)
        )
    for labels in incomplete_labels:
        with pytest.raises(ValueError, match="missing value"):
            contingency_matrix(labels, [0, 1])


@pytest.mark.large
@pytest.mark.parametrize("k", [3000, 900_000])
def test_large_sparse_contingency_matches_sklearn(k):
    labels_true, labels_pred = (side * 2**33 for side in make_labelings(1_200_000, k, 500))
    expected = sklearn.metrics.cluster.contingency_matrix(labels_true, labels_pred, sparse=True)
    actual = contingency_matrix(labels_true, labels_pred, sparse=True)
    assert type(actual) is type(expected)
    assert not (actual != expected).nnz


def test_batches_accumulate_and_rejected_batch_is_ignored():
    labels_true, labels_pred = make_labelings(2000, 50, 30)
    names = np.char.add("class ", labels_true.astype(str))
    table = Contingency()
    for i, rows in enumerate(
        np.split(np.argsort(labels_true, kind="stable"), [0, 700, 701, 705, 1900])
    ):
        table.update(
            names[rows].tolist() if i % 2 else names[rows], labels_pred[rows].astype("if"[i % 2])
        )
        table = pickle.loads(pickle.dumps(table))
    with pytest.raises(ValueError, match="labels_true mixes int and str"):
        table.update([1], [1])
    expected = Contingency(names, labels_pred)
    assert table.n_samples == 2000
    assert_array_equal(table.classes, expected.classes)
    assert_array_equal(table.matrix(), expected.matrix())
    assert table.adjusted_mutual_info() == expected.adjusted_mutual_info()


@pytest.mark.cpu_only
@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array, sparse.csc_matrix])
def test_pair_counts_beyond_64_bits_are_exact(convert):
    counts = [[3 * 10**10, 10**10, 0], [0, 0, 0], [7, 2 * 10**10, 0]]
    table = Contingency.from_matrix(convert(counts))
    n = 6 * 10**10 + 7
    separated_pairs = 3 * 10**10 * 2 * 10**10 + 7 * 10**10
    joined_pairs = sum(count * (count - 1) // 2 for row in counts for count in row)
    assert table.rand() == float(Fraction(separated_pairs + joined_pairs, n * (n - 1) // 2))
    assert table.pair_confusion().sum() == n * (n - 1)
    expected = sklearn.metrics.mutual_info_score(None, None, contingency=[[3, 1], [0, 2]])
    assert metrics.mutual_info_score(None, None, contingency=convert(counts)) == pytest.approx(
        expected
    )
    assert table.adjusted_mutual_info() == pytest.approx(table.normalized_mutual_info())


def test_non_integer_labels_warn():
    with pytest.warns(UserWarning, match="labels_pred has fractions"):
        assert metrics.rand_score([0, 1], [0.25, 0.5]) == 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Contingency([0, 1], [0]), "labels_true has 2 and labels_pred has 1"),
        (lambda: Contingency([0, 1]), "labels_pred must be 1D"),
        (lambda: metrics.rand_score(None, None), "labels_true must be 1D"),
        (lambda: Contingency([0, np.nan], [0, 1]), "labels_true contains NaN"),
        (lambda: Contingency([0, 1], ["a", np.nan]), "labels_pred contains NaN"),
        (lambda: Contingency([0, None], [0, 1]), "missing value"),
        (lambda: Contingency(np.ma.masked_equal([0, 1], 1), [0, 1]), "missing value"),
        (lambda: Contingency(np.array(["NaT"], "M8[D]"), [0]), "missing value"),
        (lambda: Contingency([1, "1"], [0, 1]), "mixes int and str"),
        (lambda: Contingency([1j], [0]), "numbers or strings"),
        (lambda: Contingency([{}], [0]), "numbers or strings"),
        (lambda: Contingency([0], [0]).v_measure(beta=-1), "beta"),
        (
            lambda: Contingency([0], [0]).adjusted_mutual_info(average_method="mean"),
            "average_method",
        ),
        (lambda: contingency_matrix([0], [0], eps=1, sparse=True), "eps"),
        (lambda: contingency_matrix([0] * 300, [0] * 300, dtype=np.int8), "cannot hold"),
        (lambda: Contingency.from_matrix([[1, -1]]), "negative"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.cpu_only
def test_oversized_dense_table_raises_memory_error():
    pytest.importorskip("psutil")
    with pytest.raises(MemoryError, match="sparse=True"):
        contingency_matrix(np.arange(10**6), np.arange(10**6))


def test_adjusted_rand_is_exact_for_million_labels():
    """The adjusted Rand index equals its exact value when pair-count products exceed 2**63."""
    rng = np.random.RandomState(10)
    n = 1_000_000
    a = rng.randint(0, 3, n).astype(np.int32)
    b = np.where(rng.uniform(size=n) < 0.6, a, rng.randint(0, 4, n)).astype(np.int32)
    pairs_in_both, pairs_in_a, pairs_in_b = (
        sum(comb(int(c), 2) for c in np.bincount(v)) for v in (4 * a + b, a, b)
    )
    expected_pairs = Fraction(pairs_in_a * pairs_in_b, comb(n, 2))
    expected = (pairs_in_both - expected_pairs) / (
        Fraction(pairs_in_a + pairs_in_b, 2) - expected_pairs
    )
    assert metrics.adjusted_rand_score(a, b) == pytest.approx(float(expected), rel=1e-12)


@pytest.mark.filterwarnings("ignore")
def test_adjusted_mutual_info_handles_degenerate_labelings():
    """Identical partitions score 1 at every size; a single cluster against a split scores 0."""
    for n in range(2, 65):
        singletons = np.arange(n)
        one_cluster = np.zeros(n, dtype=int)
        scores = [
            metrics.adjusted_mutual_info_score(singletons, singletons[::-1] + 7),
            metrics.adjusted_mutual_info_score(one_cluster, one_cluster + 3),
            metrics.adjusted_mutual_info_score(one_cluster, singletons),
            metrics.adjusted_mutual_info_score(singletons % 2, one_cluster),
        ]
        assert scores == pytest.approx([1, 1, 0, 0], abs=1e-9), f"{n} samples"
