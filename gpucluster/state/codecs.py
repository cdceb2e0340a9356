"""How each estimator's private attributes map to the saved-model keys, which never change.

Nothing is validated here: `persistence` checks the state of a file before it is unpacked.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.density.hdbscan import HDBSCANFit
from ..algorithms.hierarchy.agglomerative import HierarchyFit
from ..algorithms.spectral.affinities import Kernel
from ..backend.host.cf_tree import FeatureTree
from ..data.finite_rows import NonFiniteRows
from .birch_tree import pack_feature_tree, unpack_feature_tree
from .merges import pack_dendrogram, pack_merge_tree, unpack_dendrogram, unpack_merge_tree

State = dict[str, Any]

_COMMON_ATTRIBUTES = {"output": "_sklearn_output_config"}


class StateCodec(NamedTuple):
    """`stored` maps a key to the attribute that holds just its value, and may be absent.

    The `converted` attributes exist together, once the model is fitted. `pack` receives their
    values and `unpack` returns them, in that order.
    """

    stored: Mapping[str, str] = {}
    converted: tuple[str, ...] = ()
    pack: Callable[..., State] = dict
    unpack: Callable[[State], tuple[Any, ...]] = lambda state: ()

    def split_state(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], State]:
        """Return the `attributes` that this codec does not cover, and the state of the others."""
        remaining = dict(attributes)
        stored = {**_COMMON_ATTRIBUTES, **self.stored}
        state = {key: remaining.pop(name) for key, name in stored.items() if name in remaining}
        if all(name in remaining for name in self.converted):
            state |= self.pack(*map(remaining.pop, self.converted))
        return remaining, state

    def restore_attributes(self, state: State) -> dict[str, Any]:
        """Rebuild the private attributes that `split_state` converted to `state`."""
        stored = {**_COMMON_ATTRIBUTES, **self.stored}
        attributes = {name: state[key] for key, name in stored.items() if key in state}
        if state.keys() - stored.keys():
            attributes.update(zip(self.converted, self.unpack(state), strict=True))
        return attributes


def _pack_hdbscan(fit: HDBSCANFit, rows: Any) -> State:
    return {
        **pack_dendrogram(fit.tree),
        "rows": rows,
        "row_faults": fit.non_finite_rows.codes,
        "fitted_labels": fit.labels,
        "cluster_reaches": fit.max_reachabilities,
        "selection": fit.selection_params,
        "fitted_metric": fit.metric,
        "metric_options": fit.options,
        "fitted_min_samples": fit.min_samples,
        "fitted_alpha": fit.alpha,
    }


def _unpack_hdbscan(state: State) -> tuple[HDBSCANFit, Any]:
    codes = state.get("row_faults")
    fit = HDBSCANFit(
        non_finite_rows=NonFiniteRows(None if codes is None else codes.astype(np.int8, copy=False)),
        tree=unpack_dendrogram(state),
        labels=state["fitted_labels"].astype(np.int32, copy=False),
        max_reachabilities=state["cluster_reaches"],
        selection_params=state["selection"],
        metric=state["fitted_metric"],
        options=state["metric_options"],
        min_samples=int(state["fitted_min_samples"]),
        alpha=float(state["fitted_alpha"]),
    )
    return fit, state.get("rows")


def _pack_hierarchy(fit: HierarchyFit) -> State:
    return {
        **pack_merge_tree(fit.tree),
        "fitted_linkage": fit.method,
        "stops_from": fit.min_clusters_for_early_stop,
    }


def _unpack_hierarchy(state: State) -> tuple[HierarchyFit]:
    return (HierarchyFit(unpack_merge_tree(state), state["fitted_linkage"], state["stops_from"]),)


def _pack_birch(tree: FeatureTree, dtype: np.dtype) -> State:
    return {**pack_feature_tree(tree), "centre_type": dtype.name}


def _unpack_birch(state: State) -> tuple[FeatureTree, np.dtype]:
    return unpack_feature_tree(state), np.dtype(state["centre_type"])


def _pack_spectral(kernel: Kernel | None, matrix: Any) -> State:
    """The affinity matrix of a named kernel is not built."""
    if kernel is None:
        return {"affinities": matrix}
    return {"rows": matrix, "kernel": [kernel.name, kernel.gamma, kernel.degree, kernel.coef0]}


def _unpack_spectral(state: State) -> tuple[Kernel | None, Any]:
    if "kernel" not in state:
        return None, state["affinities"]
    name, gamma, degree, coef0 = state["kernel"]
    return Kernel(name, float(gamma), float(degree), float(coef0)), state["rows"]


MINIBATCH_CODEC = StateCodec(
    {
        "centre_weights": "_counts",
        "centre_lengths": "_lengths",
        "rows_since_restart": "_rows_since_restart",
        "stream": "_random_state",
    }
)
DBSCAN_CODEC = StateCodec({"metric_options": "_metric_options"})
HDBSCAN_CODEC = StateCodec({}, ("_fit", "_rows"), _pack_hdbscan, _unpack_hdbscan)
HIERARCHY_CODEC = StateCodec({}, ("_fit",), _pack_hierarchy, _unpack_hierarchy)
BIRCH_CODEC = StateCodec({}, ("_tree", "_dtype"), _pack_birch, _unpack_birch)
SPECTRAL_CODEC = StateCodec({}, ("_kernel", "_kept"), _pack_spectral, _unpack_spectral)
