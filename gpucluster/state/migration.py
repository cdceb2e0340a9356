"""Pickles of version 0.1.0, which name private modules, classes and attributes.

Every string here is a name in those pickles, so no move or rename may change it. The named tuples
are pickled by position, so their fields must keep their order.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from ..algorithms.density.hdbscan import HDBSCANFit
from ..algorithms.hierarchy.agglomerative import HierarchyFit
from ..algorithms.spectral.affinities import Kernel
from ..backend.host.cf_insertion import Tables
from ..backend.host.cf_tree import FeatureTree
from ..backend.host.dendrogram import Dendrogram
from ..backend.host.merge_tree import MergeTree
from ..data.finite_rows import NonFiniteRows
from . import codecs

_CLASSES = {
    "gpucluster.algorithms.finite_rows.Faults": NonFiniteRows,
    "gpucluster.algorithms.spectral.affinities.Kernel": Kernel,
    "gpucluster.backend.host.cf_insertion.Tables": Tables,
    "gpucluster.backend.host.cf_tree.FeatureTree": FeatureTree,
    "gpucluster.backend.host.dendrogram.Dendrogram": Dendrogram,
    "gpucluster.backend.host.merge_tree.MergeTree": MergeTree,
    "gpucluster.cluster._agglomerative._Fit": HierarchyFit,
    "gpucluster.cluster._hdbscan._Fit": HDBSCANFit,
}
_ATTRIBUTES = (
    (codecs.MINIBATCH_CODEC, ("_counts", "_lengths", "_rows_since_restart", "_random_state")),
    (codecs.DBSCAN_CODEC, ("_metric_options",)),
    (codecs.HDBSCAN_CODEC, ("_fit", "_rows")),
    (codecs.HIERARCHY_CODEC, ("_fit",)),
    (codecs.BIRCH_CODEC, ("_tree", "_dtype")),
    (codecs.SPECTRAL_CODEC, ("_kernel", "_kept")),
)
"""The old names of each codec's attributes, in the codec's order."""


def register_old_classes() -> None:
    """Let `pickle` find each class at its old path. It imports the estimator's class first."""
    for path, current_class in _CLASSES.items():
        module_name, _, class_name = path.rpartition(".")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, class_name, current_class)


def migrate_attributes(codec: codecs.StateCodec, attributes: dict[str, Any]) -> dict[str, Any]:
    """An estimator's `attributes` under their current names."""
    old_names = next((names for candidate, names in _ATTRIBUTES if candidate is codec), ())
    new_names = dict(zip(old_names, (*codec.stored.values(), *codec.converted), strict=False))
    return {new_names.get(name, name): _migrate_value(value) for name, value in attributes.items()}


def _migrate_value(value: Any) -> Any:
    """`FeatureTree` is the only class that is pickled by the names of its attributes."""
    if not isinstance(value, FeatureTree) or vars(value).keys() != {"scale", "rows_seen", "tables"}:
        return value
    old = vars(value)
    tables: Tables = old["tables"]
    tree = FeatureTree(tables.means.shape[1], old["scale"])
    tree.tables = tables
    tree.rows_seen = old["rows_seen"]
    return tree
