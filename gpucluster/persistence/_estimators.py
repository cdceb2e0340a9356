"""The saved-model schema of each estimator. Its keys never change.

When an estimator's private state changes, update its codec in `state/codecs.py`, not the keys.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import cluster
from .._sklearn_compat import validate_parameter_constraints
from ..algorithms.hierarchy.agglomerative import LINKAGE_METHODS
from ..algorithms.spectral.affinities import KERNELS
from ..cluster import _hdbscan
from ..cluster._base import PICKLED_STATE_KEY, DeviceEstimator
from ..data.finite_rows import INFINITE, MISSING
from ..quantize import VectorQuantizer
from ._archive import UnknownNameError
from ._birch_tree import FEATURE_TREE_FIELDS, check_feature_tree
from ._fields import (
    FLOATS,
    INTEGERS,
    NAMES,
    ROWS,
    AxisSizes,
    Field,
    ModelState,
    check_format,
    check_range,
)
from ._merges import MERGE_FIELDS, TREE_FIELDS, check_dendrogram, check_merge_tree


class ModelSchema(NamedTuple):
    """A field whose name ends in "_" is that attribute; the class's codec converts the others."""

    estimator_class: type[DeviceEstimator]
    fields: dict[str, Field]
    check: Callable[[ModelState, AxisSizes], None] = lambda state, sizes: None


def _check_minibatch(state: ModelState, sizes: AxisSizes) -> None:
    check_range("centre_weights", state["centre_weights"], 0, np.inf)


def _check_metric_options(state: ModelState, n_features: int) -> None:
    """Validate `VI` on load, so that the error names the file instead of a later prediction."""
    inverse_covariance = state["metric_options"].get("VI")
    check_format(
        inverse_covariance is None or np.shape(inverse_covariance) == (n_features, n_features),
        "VI does not match the features",
    )


def _check_dbscan(state: ModelState, sizes: AxisSizes) -> None:
    _check_metric_options(state, sizes["d"])
    check_range("core_sample_indices_", state["core_sample_indices_"], 0, sizes["n"] - 1)


def _check_hdbscan(state: ModelState, sizes: AxisSizes) -> None:
    check_dendrogram(state)
    heights = state["merge_heights"]
    codes = state.get("row_faults")
    selection_params = state["selection"]
    check_range("merge_heights", heights, 0, np.inf)
    check_format((heights[1:] >= heights[:-1]).all(), "merge_heights do not ascend")
    finite_count = sizes["n"] if codes is None else np.count_nonzero(codes == 0)
    check_format(finite_count == sizes["m"], "the hierarchy does not match the rows")
    check_format(
        codes is None or np.isin(codes, (0, INFINITE, MISSING)).all(),
        "row_faults has an invalid code",
    )
    check_range("fitted_labels", state["fitted_labels"], -1, sizes["k"] - 1)
    check_format(
        0 < state["fitted_min_samples"] <= finite_count, "fitted_min_samples is out of range"
    )
    check_format(0 < state["fitted_alpha"] < np.inf, "fitted_alpha is out of range")
    check_format(
        ("rows" in state) != (state["fitted_metric"] == "precomputed"),
        "rows contradicts fitted_metric",
    )
    check_format(
        selection_params.keys() == _hdbscan._SELECTION_CONSTRAINTS.keys(), "selection is incomplete"
    )
    validate_parameter_constraints(_hdbscan._SELECTION_CONSTRAINTS, selection_params, "HDBSCAN")
    _check_metric_options(state, sizes["d"])


def _check_agglomerative(state: ModelState, sizes: AxisSizes) -> None:
    check_format(state["fitted_linkage"] in LINKAGE_METHODS, "fitted_linkage is unknown")
    check_format(0 < state["n_clusters_"] <= sizes["m"], "n_clusters_ is out of range")
    check_merge_tree(state)


def _check_feature_agglomeration(state: ModelState, sizes: AxisSizes) -> None:
    check_format(sizes["m"] == sizes["d"], "the hierarchy does not match the features")
    check_range("labels_", state["labels_"], 0, state["n_clusters_"] - 1)
    _check_agglomerative(state, sizes)


def _check_birch(state: ModelState, sizes: AxisSizes) -> None:
    check_format(state["centre_type"] in ("float32", "float64"), "centre_type is not a float dtype")
    check_feature_tree(state)


def _check_spectral(state: ModelState, sizes: AxisSizes) -> None:
    if "kernel" in state:
        name, gamma, _, _ = state["kernel"]
        check_format(
            name in KERNELS and 0 <= gamma <= sys.float_info.max,
            "kernel has an invalid name or gamma",
        )


_COMMON_FIELDS = {
    "n_features_in_": Field(int, "d"),
    "feature_names_in_": Field(NAMES, "d", optional=True),
    "device_": Field(str),
    "output": Field(dict, optional=True),
}
_CENTER_FIELDS = {
    "cluster_centers_": Field(ROWS, "k d"),
    "labels_": Field(INTEGERS, "n"),
    "n_iter_": Field(int),
}
_HIERARCHY_FIELDS = {
    "labels_": Field(INTEGERS, "m"),
    "n_clusters_": Field(int),
    "n_leaves_": Field(int, "m"),
    "n_connected_components_": Field(int),
    "children_": Field(INTEGERS, "s 2"),
    "distances_": Field(FLOATS, "s", optional=True),
    **TREE_FIELDS,
    "fitted_linkage": Field(str),
    "stops_from": Field(float),
}

SCHEMAS = {
    "KMeans": ModelSchema(cluster.KMeans, {**_CENTER_FIELDS, "inertia_": Field(float)}),
    "MiniBatchKMeans": ModelSchema(
        cluster.MiniBatchKMeans,
        {
            "cluster_centers_": Field(ROWS, "k d"),
            "labels_": Field(INTEGERS, "n", optional=True),
            "inertia_": Field(float, optional=True),
            "n_iter_": Field(int, optional=True),
            "n_steps_": Field(int),
            "centre_weights": Field(FLOATS, "k"),
            "centre_lengths": Field(FLOATS, "k", optional=True),
            "rows_since_restart": Field(int),
            "stream": Field(np.random.RandomState, optional=True),
        },
        _check_minibatch,
    ),
    "DBSCAN": ModelSchema(
        cluster.DBSCAN,
        {
            "labels_": Field(INTEGERS, "n"),
            "core_sample_indices_": Field(INTEGERS, "c"),
            "components_": Field(ROWS, "c d"),
            "metric_options": Field(dict),
        },
        _check_dbscan,
    ),
    "HDBSCAN": ModelSchema(
        cluster.HDBSCAN,
        {
            "labels_": Field(INTEGERS, "n"),
            "probabilities_": Field(FLOATS, "n"),
            "centroids_": Field(FLOATS, "k d", optional=True),
            "medoids_": Field(FLOATS, "k d", optional=True),
            "minimum_spanning_tree_": Field(FLOATS, "m-1 3", optional=True),
            **MERGE_FIELDS,
            "rows": Field(ROWS, "n d", optional=True),
            "row_faults": Field(INTEGERS, "n", optional=True),
            "fitted_labels": Field(INTEGERS, "m"),
            "cluster_reaches": Field(FLOATS, "k"),
            "selection": Field(dict),
            "fitted_metric": Field(str),
            "metric_options": Field(dict),
            "fitted_min_samples": Field(int),
            "fitted_alpha": Field(float),
        },
        _check_hdbscan,
    ),
    "MeanShift": ModelSchema(cluster.MeanShift, _CENTER_FIELDS),
    "AgglomerativeClustering": ModelSchema(
        cluster.AgglomerativeClustering, _HIERARCHY_FIELDS, _check_agglomerative
    ),
    "FeatureAgglomeration": ModelSchema(
        cluster.FeatureAgglomeration, _HIERARCHY_FIELDS, _check_feature_agglomeration
    ),
    "Birch": ModelSchema(
        cluster.Birch,
        {
            "subcluster_centers_": Field(FLOATS, "k d"),
            "subcluster_labels_": Field(INTEGERS, "k"),
            "labels_": Field(INTEGERS, "n", optional=True),
            **FEATURE_TREE_FIELDS,
            "centre_type": Field(str),
        },
        _check_birch,
    ),
    "SpectralClustering": ModelSchema(
        cluster.SpectralClustering,
        {
            "labels_": Field(INTEGERS, "n"),
            "affinities": Field(ROWS, "n n", optional=True),
            "rows": Field(ROWS, "n d", optional=True),
            "kernel": Field(list, optional=True),
        },
        _check_spectral,
    ),
    "AffinityPropagation": ModelSchema(
        cluster.AffinityPropagation,
        {
            **_CENTER_FIELDS,
            "cluster_centers_": Field(ROWS, "k d", optional=True),
            "cluster_centers_indices_": Field(INTEGERS, "k"),
            "affinity_matrix_": Field(FLOATS, "n n"),
        },
    ),
    "VectorQuantizer": ModelSchema(
        VectorQuantizer,
        {"codebook_": Field(ROWS, "k d"), "distortion_": Field(float), "n_iter_": Field(int)},
    ),
}

_LAZY_ATTRIBUTES = {"condensed_tree_", "linkage_matrix_"}
_UNSAVED_PARAMETERS = {"memory"}
"""A cache affects no result, and a file must not make a later fit load a directory of pickles."""


def get_estimator_name(model: Any) -> str:
    for name, schema in SCHEMAS.items():
        if type(model) is schema.estimator_class:
            return name
    raise ValueError(
        f"A model file holds only gpucluster's own estimators; got {type(model).__module__}."
        f"{type(model).__qualname__}."
    )


def serialize_model(model: Any) -> tuple[str, dict[str, Any], ModelState]:
    """Return an estimator's name, its parameters, and its state on the host."""
    name = get_estimator_name(model)
    parameters = model.get_params(deep=False)
    fields = _COMMON_FIELDS | SCHEMAS[name].fields
    attributes = model.__getstate__()
    state = attributes.pop(PICKLED_STATE_KEY)
    public_names = {key for key in fields if key.endswith("_")}
    for attribute in attributes.keys() - parameters.keys() - public_names - _LAZY_ATTRIBUTES:
        check_format(attribute.startswith("_"), f"{attribute} was added to it; move that to extras")
    state |= {key: attributes.get(key) for key in public_names}
    if parameters.get("metric") != "cosine":
        state.pop("centre_lengths", None)  # stale value from an earlier cosine fit
    state = {
        k: field.to_host_value(state[k]) for k, field in fields.items() if state.get(k) is not None
    }
    return name, {k: v for k, v in parameters.items() if k not in _UNSAVED_PARAMETERS}, state


def deserialize_model(name: str, parameters: dict[str, Any], state: ModelState) -> Any:
    """Invert `serialize_model`. Parameters that the file lacks take their defaults."""
    if name not in SCHEMAS:
        raise UnknownNameError(f"estimator {name!r}")
    schema = SCHEMAS[name]
    fields = _COMMON_FIELDS | schema.fields
    known_parameters = schema.estimator_class().get_params(deep=False)
    saved_names = known_parameters.keys() - _UNSAVED_PARAMETERS
    unknown_keys = (parameters.keys() - saved_names) | (state.keys() - fields)
    if unknown_keys:
        raise UnknownNameError(f"entry {min(unknown_keys)!r} of {name}")
    model = schema.estimator_class(**parameters)
    is_fitted = bool(state.keys() - {"output"})
    model._validate_params()
    sizes: AxisSizes = {}
    for key, field in fields.items():
        if key in state:
            field.check_value(key, state[key], sizes)
        else:
            check_format(field.optional or not is_fitted, f"{key} is missing")
    if is_fitted:
        schema.check(state, sizes)
    attributes = {key: value for key, value in state.items() if key.endswith("_")}
    private_state = {key: value for key, value in state.items() if key not in attributes}
    if "centre_weights" in state:
        private_state["centre_weights"] = state["centre_weights"].astype(np.float64, copy=False)
    model.__setstate__({**attributes, PICKLED_STATE_KEY: private_state})
    return model
