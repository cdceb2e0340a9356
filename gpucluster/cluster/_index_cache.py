"""A cache of the neighbor index of a model's training rows, filled at its second prediction.

The cache is external to the model, so that copies, pickles and saved files do not include it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..algorithms.neighbors.search import NeighborSearch
from ..backend import Backend
from ..backend.matrix import Matrix


class _CacheEntry(NamedTuple):
    dependencies: tuple[Any, ...]
    neighbor_search: NeighborSearch | None  # None until the second prediction, to save memory


_cache: WeakKeyDictionary[Any, _CacheEntry] = WeakKeyDictionary()


def get_cached_search(
    model: Any,
    dependencies: tuple[Any, ...],
    build_search: Callable[[Backend], NeighborSearch],
    backend: Backend,
    queries: Matrix,
) -> NeighborSearch:
    """Return the cached result of `build_search`, which may depend only on `dependencies`."""
    if not backend.can_cache_index:
        return build_search(backend)
    entry = _cache.get(model)
    if entry is None or not all(map(operator.is_, entry.dependencies, dependencies)):
        _cache[model] = _CacheEntry(dependencies, None)
        return build_search(backend)
    if (neighbor_search := entry.neighbor_search) is None:
        neighbor_search = build_search(backend)
        neighbor_search.prebuild_index()
        _cache[model] = _CacheEntry(dependencies, neighbor_search)
    return neighbor_search if neighbor_search.is_in_range(queries) else build_search(backend)


def evict_cached_search(model: Any) -> None:
    _cache.pop(model, None)
