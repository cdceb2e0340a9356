"""`KMeans` gives the same result for each dtype, memory layout and CSR index format."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpucluster import cluster
from tests.support.reference import run_lloyd_to_convergence


@pytest.mark.parametrize(
    "input_format",
    ["read-only", "memmap", "fortran", "strided", "reversed", "uint8", "int64", "pandas"],
)
def test_dense_formats_match_reference(input_format, tmp_path):
    """The fit is independent of the dtype and memory layout of `X`, which is not modified."""
    rng = np.random.RandomState(8)
    contiguous = rng.randint(0, 256, (200, 5)).astype(np.float64)
    init = rng.uniform(64, 192, (3, 5))
    if input_format == "read-only":
        X = contiguous.copy()
        X.setflags(write=False)
    elif input_format == "memmap":
        np.save(tmp_path / "X.npy", contiguous)
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
    elif input_format == "fortran":
        X = np.asfortranarray(contiguous)
    elif input_format == "strided":
        X = np.full((400, 15), np.nan)[::2, ::3]
        X[:] = contiguous
    elif input_format == "reversed":
        X = contiguous[::-1, ::-1].copy()[::-1, ::-1]
    elif input_format == "pandas":
        X = pytest.importorskip("pandas").DataFrame(contiguous, columns=list("abcde"))
        X = X.astype({"a": "int64", "c": "float32"}).set_axis(rng.permutation(200))
    else:
        X = contiguous.astype(input_format)
    labels, centers, inertia = run_lloyd_to_convergence(contiguous, init)
    model = cluster.KMeans(3, init=init, n_init=1, tol=0).fit(X)
    assert_array_equal(model.labels_, labels)
    assert_allclose(model.cluster_centers_, centers, rtol=1e-12)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-10)
    assert_array_equal(np.asarray(X), contiguous)


@pytest.mark.parametrize("input_format", ["int64-indices", "unsorted-indices"])
def test_csr_index_formats_match_reference(input_format):
    """A CSR matrix gives the same fit as its dense equivalent, for any index dtype or order."""
    rng = np.random.RandomState(9)
    dense = rng.uniform(1, 2, (120, 12)) * (rng.uniform(size=(120, 12)) < 0.3)
    X = sparse.csr_matrix(dense)
    if input_format == "int64-indices":
        X.indices = X.indices.astype(np.int64)
        X.indptr = X.indptr.astype(np.int64)
    else:
        order = np.lexsort((rng.uniform(size=X.nnz), X.tocoo().row))
        X = sparse.csr_matrix((X.data[order], X.indices[order], X.indptr), shape=X.shape)
        assert not X.has_sorted_indices
    labels, centers, inertia = run_lloyd_to_convergence(dense, dense[:3])
    model = cluster.KMeans(3, init=dense[:3], n_init=1, tol=0).fit(X)
    assert_array_equal(model.labels_, labels)
    assert_allclose(model.cluster_centers_, centers, rtol=0, atol=1e-12)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-10)
    assert_array_equal(X.toarray(), dense)
