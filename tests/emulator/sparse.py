"""The subset of `cupyx.scipy.sparse` that the CuPy mock implements."""

import scipy.sparse

from .arrays import asarray


class csr_matrix:
    def __init__(self, source, shape=None):
        if isinstance(source, tuple):
            source = tuple(part.get() for part in source)
        self._set_host_matrix(scipy.sparse.csr_matrix(source, shape, copy=True))

    def _set_host_matrix(self, host):
        self._host = host
        self.shape = host.shape
        self.dtype = host.dtype
        self.has_canonical_format = host.has_canonical_format
        self.nnz = host.nnz
        self.data, self.indices, self.indptr = map(asarray, (host.data, host.indices, host.indptr))

    def get(self):
        return self._host.copy()

    def tocsr(self):
        return self

    def copy(self):
        return csr_matrix(self._host)

    def sum_duplicates(self):
        self._host.sum_duplicates()
        self._set_host_matrix(self._host)


def issparse(value):
    return isinstance(value, csr_matrix)
