"""`VectorQuantizer` against float64 reference computations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

from gpucluster import KMeans, VectorQuantizer
from gpucluster.backend import get_backend
from gpucluster.quantize._unique_values import find_unique_values


def make_repeated_rows(dtype, n_features, n_samples=400):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype if dtype[0] != "f" else "i2")
    distinct = rng.integers(limits.min, limits.max, (60, n_features), endpoint=True)
    distinct[:2], distinct[2] = [[limits.min], [limits.max]], distinct[3] ^ 1
    return distinct[(60 * rng.random(n_samples) ** 2).astype(int)].astype(dtype)


ROW_FORMATS = [
    ("u1", 1),
    ("i1", 2),
    ("u1", 3),
    ("u1", 4),
    ("u1", 5),
    ("i2", 1),
    ("u2", 2),
    ("f8", 3),
]


@pytest.mark.parametrize("dtype, n_features", ROW_FORMATS)
def test_codebook_matches_weighted_kmeans_on_unique_rows(dtype, n_features):
    X = make_repeated_rows(dtype, n_features)
    _, first_indices, counts = np.unique(X, axis=0, return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    model = VectorQuantizer(7, random_state=0).fit(X)
    distinct = X[first_indices[order]].astype(model.codebook_.dtype)
    expected = KMeans(7, random_state=0, device="cpu").fit(distinct, sample_weight=counts[order])
    assert_array_equal(model.codebook_, expected.cluster_centers_)

    codes = model.encode(np.asfortranarray(X))
    squared_distances = cdist(X, model.codebook_, "sqeuclidean")
    assert_array_equal(codes, squared_distances.argmin(axis=1).astype(np.uint8), strict=True)
    assert_array_equal(model.decode(codes), model.codebook_[codes], strict=True)
    assert_array_equal(model.transform(X), model.codebook_[codes], strict=True)
    assert_allclose(model.distortion_, squared_distances.min(axis=1).mean(), 1e-9)


@pytest.mark.cpu_only
def test_unique_colors_cover_every_table_page():
    X = np.random.default_rng(0).integers(0, 256, (400_000, 3), np.uint8)
    rows, counts, inverse = find_unique_values(get_backend("cpu"), X)
    assert_array_equal(rows[inverse], X)
    assert_array_equal(counts, np.bincount(inverse))
    assert len(rows) == len(set((X.astype(int) @ [1, 256, 65536]).tolist()))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_codes, dtype", [(1, "u1"), (256, "u1"), (257, "u2"), (65_537, "u4")])
def test_few_unique_rows_are_lossless_in_smallest_dtype(n_codes, dtype):
    X = np.tile(np.arange(n_codes, dtype=float), 2)[:, None]
    model = VectorQuantizer(100_000).fit(X)
    codes = model.encode(X[-300:])
    assert (len(model.codebook_), codes.dtype, model.distortion_) == (n_codes, dtype, 0)
    assert_array_equal(model.decode(codes), X[-300:])


def test_codebook_shares_no_memory_with_input():
    X = np.eye(3)
    assert not np.shares_memory(VectorQuantizer(3).fit(X).codebook_, X)


@pytest.mark.parametrize("n_codes", [5, 100])
def test_integer_weights_match_repeated_rows(n_codes):
    X = np.unique(make_repeated_rows("u1", 3), axis=0)
    weights = np.arange(len(X)) % 4
    weighted = VectorQuantizer(n_codes, random_state=0).fit(
        np.vstack([X, X]), None, np.tile(weights, 2)
    )
    repeated = VectorQuantizer(n_codes, random_state=0).fit(X.repeat(2 * weights, axis=0))
    assert_array_equal(weighted.codebook_, repeated.codebook_)


def test_sparse_input_matches_reference():
    X = make_repeated_rows("f8", 3, 50)
    model = VectorQuantizer(4, random_state=0).fit(sparse.csr_array(X))
    assert_array_equal(model.encode(sparse.csr_array(X)), cdist(X, model.codebook_).argmin(axis=1))


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_output_type_matches_input_type(library, dtype, device):
    if library == "cupy" and device == "cpu":
        convert = np.asarray
    else:
        convert = pytest.importorskip(library).asarray
    X = make_repeated_rows("u1", 3).astype(dtype)
    X_converted = convert(X)
    expected = VectorQuantizer(5, random_state=0).fit(X)
    model = VectorQuantizer(5, random_state=0).fit(X_converted)
    decoded = model.decode(model.encode(X_converted))
    assert (
        type(decoded)
        is type(model.codebook_)
        is type(model.transform(X_converted))
        is type(X_converted)
    )
    assert_array_equal(getattr(decoded, "get", lambda: decoded)(), expected.transform(X))


def test_decode_accepts_any_shape_and_invalid_input_raises():
    with pytest.raises(NotFittedError):
        VectorQuantizer().encode(np.eye(2, dtype=np.uint8))
    model = VectorQuantizer(3).fit(np.eye(3))
    assert_array_equal(model.decode([[2], [0]]), [[[0, 0, 1]], [[1, 0, 0]]])
    assert model.decode(1).shape == (3,) and model.decode([]).shape == (0, 3)
    for codes, message in ([3], "from 0 to 2"), ([-1], "got -1"), ([1.0], "integers"):
        with pytest.raises(ValueError, match=message):
            model.decode(codes)
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.encode(np.eye(2, dtype=np.uint8))
    with pytest.raises(ValueError, match="NaN"):
        model.fit([[0.0], [np.nan]])
    with pytest.raises(ValueError, match="masked"):
        model.fit(np.ma.masked_equal(np.eye(2, dtype=np.uint8), 1))
