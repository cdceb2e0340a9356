"""A Dask array as a dataset."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from ..backend import Backend, get_memory_budget
from ..backend.metric import COSINE, Metric
from ..data.dataset import Dataset
from ..data.labels import Labels
from ..data.shards import Shard
from ..data.weights import Weights
from ..dispatch import is_gpu_faster
from ..workloads import Workload
from .chunks import as_row_chunks
from .labels import DaskLabels
from .placement import place_chunks
from .weights import DaskWeights
from .workers import TaskCall, WorkerSettings

T = TypeVar("T")


class DaskDataset(Dataset):
    is_local = False

    def __init__(
        self,
        data: Any,
        backend: Backend,
        metric: Metric,
        row_values: Any,
        device: str | None,
        row_values_name: str,
        workload: Workload,
    ) -> None:
        X = as_row_chunks(data)
        # Select the device for the whole array, so that it does not depend on partition sizes.
        worker_workload = Workload(workload.families, math.inf if is_gpu_faster(workload) else 0)
        settings = WorkerSettings(metric, device, worker_workload, get_memory_budget())
        self._placement = place_chunks(X, row_values, row_values_name, settings)
        super().__init__(backend, metric, self._placement.n_samples, X.shape[1], row_values)

    def map_shards(self, task: Callable[..., T], *args: Any) -> list[T]:
        return self._placement.run_call(TaskCall(self.get_global_statistics(), task, args))

    def map_reduce(self, task: Callable[..., T], merge: Callable[[list[T]], T], *args: Any) -> T:
        return merge(
            self._placement.run_call(TaskCall(self.get_global_statistics(), task, args), merge)
        )

    def get_device_names(self) -> str:
        return ", ".join(sorted(set(self.map_shards(_get_device_name))))

    def load_weights(self) -> Weights:
        return DaskWeights.from_dataset(self)

    def get_uniform_weights(self) -> Weights:
        return DaskWeights(self, 0, has_sample_weight=False)

    def get_center_weights(self, weights: Weights) -> Weights:
        if self.reference_points.metric.code != COSINE or not self.has_zero_rows:
            return weights
        assert isinstance(weights, DaskWeights)
        nonzero_row_weights = DaskWeights(
            self, weights.exponent, weights.has_sample_weight, excludes_zero_rows=True
        )
        return nonzero_row_weights if nonzero_row_weights.positive_count else weights

    def load_labels(self) -> Labels:
        return DaskLabels(self)


def _get_device_name(shard: Shard) -> str:
    return shard.backend.name
