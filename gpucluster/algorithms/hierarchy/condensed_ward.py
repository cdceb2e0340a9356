"""Ward's linkage of the vector that SciPy's `pdist` returns. It runs on the host."""

import numpy as np

from ...backend import get_backend
from ...backend.host.merge_tree import LOWER_NODE, MergeTree
from ...backend.host.ward_chain import merge_condensed_costs
from ...backend.interop import read_matrix
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.points import Points
from ..distance.precomputed import check_non_negative
from ..neighbors.boruvka import sort_edges_to_host
from ..progress import track_progress

_OVERFLOW_GUARD_SCALE = 2.0**-16  # the update multiplies squared distances by up to `row_count**2`


def build_condensed_ward_tree(condensed: np.ndarray, row_count: int, verbose: int) -> MergeTree:
    host = get_backend("cpu")
    host.check_available_memory(8 * len(condensed), "A copy of the distances")
    distances = Points(host, read_matrix(condensed[:, None], host), Metric(EUCLIDEAN))
    check_non_negative(float(distances.matrix.min()), distances.magnitude_range.max_abs)
    scale = distances.scale * _OVERFLOW_GUARD_SCALE
    costs = np.maximum(distances.matrix[:, 0], 0, dtype=np.float64)
    costs *= scale
    costs *= costs
    with track_progress(verbose, "Ward linkage", row_count - 1, "merge") as on_progress:
        first, second, merge_costs = merge_condensed_costs(costs, row_count, on_progress)
    with np.errstate(over="ignore"):
        heights = np.sqrt(merge_costs) / scale
    if not np.isfinite(heights.max()):
        raise ValueError("Some Ward linkage distances overflow float64: scale X down.")
    return MergeTree.from_merges(*sort_edges_to_host(host, first, second, heights), LOWER_NODE)
