"""Opens the input as a dataset: in memory, streamed from the host, or on Dask workers."""

from collections.abc import Callable
from typing import Any

from .backend import Backend, CudaUnavailableError, get_backend
from .backend.interop import is_dask, read_matrix
from .backend.metric import Metric
from .backend.points import Points
from .data.dataset import Dataset, InMemoryDataset, StreamingDataset
from .data.streaming import plan_stream
from .dispatch import SelfCheckError, select_backend
from .workloads import Workload


def select_client_backend(X: Any, device: str | None, workload: Workload) -> Backend:
    """Select this process's backend. A Dask client only merges results, so it needs no GPU."""
    try:
        return select_backend(device, workload)
    except CudaUnavailableError as error:
        if not is_dask(X) or isinstance(error, SelfCheckError):
            raise
        return get_backend("cpu")


def open_local_dataset(X: Any, backend: Backend, metric: Metric, row_values: Any = None) -> Dataset:
    if plan := plan_stream([X], backend):
        return StreamingDataset(X, backend, metric, plan, row_values)
    return InMemoryDataset(Points(backend, read_matrix(X, backend), metric), row_values)


def open_dataset(
    X: Any,
    backend: Backend,
    metric: Metric,
    row_values: Any,
    device: str | None,
    row_values_name: str,
    estimate_workload: Callable[[Any], Workload],
) -> Dataset:
    """`row_values` holds the weights or the labels. Each Dask worker resolves `device` itself."""
    if not is_dask(X):
        return open_local_dataset(X, backend, metric, row_values)
    from .distributed import DaskDataset

    return DaskDataset(
        X, backend, metric, row_values, device, row_values_name, estimate_workload(X)
    )
